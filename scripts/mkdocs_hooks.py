"""Makes a site of pages that are written to be read in the repository, as plain Markdown."""

import re
import textwrap
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
# These go into the site as they are. A notebook or a table is then a download.
AS_THEY_ARE = ["*.md", "docs/**/*.*", "examples/*.csv", "examples/*.ipynb"]
# Each of these becomes a page that shows its text.
SHOWN_AS_CODE = [
    *("examples/*.py", "examples/*.yaml", "beam_vllm/examples/text_completion.py"),
    *("Dockerfile", "cloudbuild.yaml", "flex_template/main.py", "LICENSE"),
]
_LANGUAGES = {".py": "python", ".yaml": "yaml"}
_API_MARK = re.compile(r"<!-- api: ([\w.]+) -->")
_EXAMPLE = re.compile(r"^Example:\n((?:    .*\n?)+)", re.MULTILINE)


class CodePage(File):
    """A file of code, which keeps its name so that the pages' links to it need no change."""

    def is_documentation_page(self) -> bool:
        return True

    @classmethod
    def of(cls, path: str, config: MkDocsConfig) -> File:
        language = _LANGUAGES.get(Path(path).suffix, "text")
        content = f"# `{path}`\n\n````{language}\n{(ROOT / path).read_text('utf-8')}````\n"
        page = cls.generated(config, path, content=content, inclusion=InclusionLevel.NOT_IN_NAV)
        page.dest_uri = f"{path}.html"
        return page


def _paths(patterns: list[str]) -> list[str]:
    found = (path for pattern in patterns for path in sorted(ROOT.glob(pattern)))
    return [path.relative_to(ROOT).as_posix() for path in found]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Lays the site out as the repository is, so that a page can link to a file outside docs/."""
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    plain = [File(path, str(ROOT), config.site_dir, False) for path in _paths(AS_THEY_ARE)]
    return Files(
        [*of_theme, *plain, *(CodePage.of(path, config) for path in _paths(SHOWN_AS_CODE))]
    )


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Replaces each `<!-- api: MODULE -->` by the docstrings of that module's public names."""
    if not _API_MARK.search(markdown):
        return markdown
    package = griffe.load("beam_vllm", search_paths=[ROOT], allow_inspection=False)

    def entries(mark: re.Match[str]) -> str:
        module = package.modules_collection[mark[1]]
        names = [str(name) for name in module.exports if not module[str(name)].is_module]
        return "\n\n".join(f"::: {mark[1]}.{name}" for name in names)

    return _API_MARK.sub(entries, markdown)


class ExamplesAsCode(griffe.Extension):
    """Shows the lines below a docstring's `Example:` as code, which would otherwise be prose."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub(
                lambda found: f"```python\n{textwrap.dedent(found[1]).rstrip()}\n```\n",
                obj.docstring.value,
            )
