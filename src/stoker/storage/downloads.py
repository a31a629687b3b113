"""Recognises the placeholders that an unfinished download or clone leaves in a data file's place."""


def is_web_page(head: bytes) -> bool:
    return head[:200].lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html"))


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")
