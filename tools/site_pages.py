"""MkDocs hooks that add the pages from outside docs/, and make the links to them work on the site.

The manual's links are paths in the repository. On the site, one to a module of the two packages
leads to the API reference, and one to any other file leads to a copy of that file.
"""

import ast
import posixpath
import re
from pathlib import Path, PurePosixPath

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"\[([^][]*)\]\((?!https?:|#)([^)#\s]+)(#[^)]*)?\)")
PACKAGES = ("dp_kernels/", "diffpillars/")
COMPAT = ("mmcv", "pcdet", "mmdet3d", "pytorch3d", "deformable_detr", "bev")
DETECTORS = ("caddn", "roi", "dd3d", "monoflex")


def section(name: str, level: int = 1, members: bool = True) -> str:
    """The directive with which mkdocstrings documents a module or a class."""
    directive = f"::: {name}\n    options:\n      heading_level: {level}\n"
    if not members:
        directive += "      members: false\n"
    return directive


def package_sections(package: str, listing: str) -> list[str]:
    """A section for each name that a package imports from its modules, in the order of the imports.

    A directive for the whole package would miss `attention`, which shares its module's name.
    """
    sections = [section(package, members=False)]
    for node in ast.parse((ROOT / package / listing).read_text("utf-8")).body:
        if isinstance(node, ast.ImportFrom) and node.module not in (None, package):
            module = f"{package}.{node.module}" if node.level else node.module
            for alias in node.names:
                directive = section(f"{module}.{alias.name}", 2)
                sections.append(f"{directive}      show_root_full_path: false\n")
    return sections


API = {
    "dp_kernels": package_sections("dp_kernels", "__init__.py"),
    "convert": [section("dp_kernels.convert")],
    "compat": [
        section("dp_kernels.compat"),
        *(section(f"dp_kernels.compat.{name}", 2) for name in COMPAT),
    ],
    "diffpillars": package_sections("diffpillars", "__init__.pyi"),
    "editing": [
        "# Editing and transforms\n",
        section("diffpillars.editing", 2),
        section("diffpillars.transforms", 2),
    ],
    "experiments": [section("diffpillars.experiments")],
    "models": [
        "# Models and data sets\n",
        *(section(f"diffpillars.models.detectors.{name}", 2, members=False) for name in DETECTORS),
        section("diffpillars.models.protocols", 2),
        section("diffpillars.structures.roles.HasSymmetry", 2),
        section("diffpillars.datasets.base.EvaluationOptions", 2),
        section("diffpillars.datasets.landmarks", 2),
        section("diffpillars.datasets.clevr.tracing", 2, members=False),
        section("diffpillars.datasets.kitti.calibration.Calibration", 2),
        section("diffpillars.datasets.pascal3d.viewpoint.Viewpoint", 2),
        section("diffpillars.studio.open_studio", 2),
    ],
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the API's pages, and every file outside docs/ to which a chain of links leads."""
    for name, sections in API.items():
        files.append(File.generated(config, f"api/{name}.md", content="\n".join(sections)))

    waiting = ["README.md", *(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
    seen = set(waiting)
    while waiting:
        path = waiting.pop()
        text = (ROOT / path).read_text("utf-8")
        if path.endswith(".md"):
            targets = {_resolved(path, link[2]) for link in LINK.finditer(text)}
            new = {x for x in targets - seen if not x.startswith("docs/") and not _is_module(x)}
            seen |= new
            waiting.extend(new)
        else:
            text = f"# {path}\n\n````{PurePosixPath(path).suffix[1:]}\n{text}````\n"
        if not path.startswith("docs/"):
            files.append(File.generated(config, _site_path(path), content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Turns each link's path in the repository into its place on the site."""
    here = page.file.src_uri
    source = f"docs/{here}"
    if here == "index.md":
        source = "README.md"
    elif here.startswith("repository/"):
        source = here.removeprefix("repository/")

    def rewritten(link: re.Match[str]) -> str:
        text, path, anchor = link.groups("")
        target = _resolved(source, path)
        if _is_module(target):
            return f"[{text}][{_identifier(target, text)}]"
        relative = posixpath.relpath(_site_path(target), posixpath.dirname(here) or ".")
        return f"[{text}]({relative}{anchor})"

    return LINK.sub(rewritten, markdown)


def _resolved(source: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), link))


def _is_module(path: str) -> bool:
    return path.startswith(PACKAGES) and path.endswith((".py", ".pyi"))


def _identifier(path: str, text: str) -> str:
    """The module at this path, or its member if the link's text is a name other than its own."""
    module = ".".join(PurePosixPath(path).with_suffix("").parts).removesuffix(".__init__")
    name = re.fullmatch(r"`(\w+)`", text)
    if name is None or (name[1] == module.rpartition(".")[2] and not _defines(path, name[1])):
        return module
    return f"{module}.{name[1]}"


def _defines(path: str, name: str) -> bool:
    return f"\ndef {name}(" in (ROOT / path).read_text("utf-8")


def _site_path(path: str) -> str:
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"repository/{path.removesuffix('.md')}.md"
