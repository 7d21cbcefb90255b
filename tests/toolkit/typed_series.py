"""A series carried with the type check, on real git objects and without a fork around it."""

GAP = "".join(f"# {number}\n" for number in range(8))


def edited(files, edits):
    """An edit is (name, old, new). With no `old` it writes the file; with neither, deletes it."""
    files = dict(files)
    for name, old, new in edits:
        assert old is None or files[name].count(old) == 1, (name, old)
        files[name] = new if old is None else files[name].replace(old, new)
    return {name: text for name, text in files.items() if text is not None}


def carry(bench, files, upstream, *patches, overlay=None):
    """Return the steps and the overlay's findings. A file is named by its module in `pkg`."""

    def in_package(files):
        return {f"pkg/{name}.py": text for name, text in files.items()}

    versions = [files]
    for edits in patches:
        versions.append(edited(versions[-1], edits))
    base, *patched = map(in_package, versions)
    return bench.replay(base, in_package(edited(files, upstream)), patched, overlay)
