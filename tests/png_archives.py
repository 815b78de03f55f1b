"""Writer for the screen archives of synthetic Atari-HEAD trials."""

import io
import tarfile

from PIL import Image


def write_png_archive(path, screens_by_name):
    """Write each RGB screen as a PNG member of a `.tar.bz2`, in the order of the dict."""
    with tarfile.open(path, "w:bz2") as archive:
        for name, screen in screens_by_name.items():
            png = io.BytesIO()
            Image.fromarray(screen).save(png, "png")
            member = tarfile.TarInfo(name)
            member.size = png.tell()
            archive.addfile(member, io.BytesIO(png.getvalue()))
