"""Model files: UAI's `.uai`, `.evid` and `.MAR`, and libDAI's `.fg`."""
