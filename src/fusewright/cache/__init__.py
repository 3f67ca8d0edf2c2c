"""The disk cache. It only saves time: any part of it may be damaged or deleted at any moment."""

from fusewright.cache.entries import contents, entry, holds, mark
from fusewright.cache.folders import folder

__all__ = ["contents", "entry", "folder", "holds", "mark"]
