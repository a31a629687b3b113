"""What an unfinished download or clone leaves under a data file's name."""


def is_web_page(head: bytes) -> bool:
    return head[:200].lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html"))


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")
