from pathlib import Path

import diffpillars
from diffpillars.cli.options import ModelOptions, Overwrite, command


def demo(options: ModelOptions, out: Path = Path("out/demo"), overwrite: Overwrite = False) -> None:
    """Reconstructs, edits and re-renders an official CLEVR image.

    Args:
        out: The folder for the figure, demo.png, and its scene, scene.json.
    """
    scene = diffpillars.run_demo(model := options.load(), out, overwrite, **options.sampling)
    print(f"Found {len(scene.objects)} objects on {model.device}: {', '.join(scene.labels)}")
    print(f"Wrote {out / 'demo.png'} and {out / 'scene.json'}")


main = command("demo", demo)
