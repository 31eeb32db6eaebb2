"""Environments from pinned sources, and whether a result came from exactly those.

The receipt names the stage that refused:

- `request`: a commit that is not 40 hex digits; a wheel with no sha256; a moving address, which lies under a folder
  `latest`, or under `develop`, `main` or `master` and not also under a folder named for the commit.
- `clone`: a repository that cannot be fetched.
- `checkout`: a commit that the repository lacks, or another HEAD than the requested commit.
- `download`, `build`: a wheel that cannot be had.
- `digest`: a wrong sha256; a file that changed between download and install; a wheel of another distribution. A
  verified wheel may have `0.0.0` in its file name, and the receipt then has the version from its metadata.
- `install`: a wheel, or something that it requires, that does not install.

Every wheel is fetched or built afresh, in an empty folder, and an environment that held pins is made anew before it
takes others. So nothing of an earlier run is used. The receipt is rewritten at each stage, with passwords and query
strings hidden. `NAME=` with no value is ignored, so that a workflow can pass its empty inputs.

A run is only a probe if:

- a side is incomplete, or `--set` changed the case;
- the last `align pin` was refused, was cut off, or ran in mode `develop`;
- no backend of the case imported a pinned component. `paddlefleet-ops` counts only as the module `paddlefleet_ops`;
- an imported package has no pin, is not the released version, or is not the copy that `align pin` installed;
- it has the released version number, but came from a file, a repository or a source tree;
- it was edited after its install. Python files are checked by digest, and compiled libraries by size;
- the checkout of `align` has uncommitted changes, other than new baselines during `align freeze`.
"""
