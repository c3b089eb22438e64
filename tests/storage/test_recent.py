"""What a process remembers of files."""

import pytest

from feedline.storage.recent import Recent


@pytest.mark.parametrize("room", [3, 2000])
@pytest.mark.parametrize("is_weighed", [False, True])
def test_what_is_in_use_outlasts_the_rest(room, is_weighed):
    kept = Recent(10**6, lambda _: 10, 10 * room) if is_weighed else Recent(room)
    for number in range(2 * room):
        kept.put(number, number)
        assert kept.get(0) == 0
    assert kept.get_each([1, 2 * room - 1]) == [None, 2 * room - 1] and len(kept) == room
