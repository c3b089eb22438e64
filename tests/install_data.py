"""For install.sh: writes the examples' data, and reads it with nothing but Feedline's extras."""

import json
from pathlib import Path

import feedline as fl
import sounds
import videos
from support import run

assert "site-packages" in fl.__file__, fl.__file__
Path("web.jsonl").write_text("\n".join(json.dumps({"text": f"Page {n}."}) for n in range(50)))
sounds.write_manifests(Path())
videos.write_classes(Path("videos"), 15)

for data in (
    fl.jsonl("web.jsonl").tokenize("openai-community/gpt2"),
    fl.jsonl("speech.jsonl").decode_audio("audio_filepath", fl.audio.LogMel(), root="recordings"),
    fl.video_folder("videos").decode_video("video", frames=2),
):
    assert len(run(data.take(2), workers=1)) == 2
