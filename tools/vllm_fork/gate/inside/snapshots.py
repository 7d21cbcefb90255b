"""Download models, or offline find them in the cache, and print where each is."""

import importlib
import json
import sys

_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]


def main() -> None:
    download = importlib.import_module("huggingface_hub").snapshot_download
    paths = {}
    for name in sys.argv[1:]:
        try:
            paths[name] = download(name, allow_patterns=_FILES, ignore_patterns=["*/*"])
        except Exception as error:
            sys.exit(f"{name}: {str(error).strip().splitlines()[0]}")
    print(json.dumps(paths))


if __name__ == "__main__":
    main()
