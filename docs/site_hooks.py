"""Lays the site out as the repository is laid out, so that a link works in both places."""

import re
from pathlib import Path

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]


def on_files(files, config):
    """Adds the pages beside docs/, and a page for each example."""
    found = [file for file in files if file.src_dir != config.docs_dir]  # The theme's.
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.*")]:
        if path.suffix not in (".py", ".pyc"):
            name = path.relative_to(ROOT).as_posix()
            found.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    examples = sorted(ROOT.glob("examples/*.py"))
    pages = {path.stem: f"# {path.name}\n\n````python\n{path.read_text()}````" for path in examples}
    links = (f"- [{path.name}]({path.stem}.md)" for path in examples)
    pages["index"] = "\n".join(["# Examples\n", *links])
    for name, text in pages.items():
        found.append(File.generated(config, f"examples/{name}.md", content=text))
    return Files(found)


def on_page_markdown(markdown, **_):
    """Points the links to examples at those pages, and leaves only the text of those to code."""
    code = r"\[([^][]*)\]\((?:\.\./)*(?:benchmarks|fuzz|src|tests)\b[^().]*(?:\.(?!md)\w+)?\)"
    markdown = re.sub(code, r"\1", markdown)
    link = r"\]\(((?:\.\./)*examples)/?(?:(\w+)\.py)?\)"
    return re.sub(link, lambda match: f"]({match[1]}/{match[2] or 'index'}.md)", markdown)
