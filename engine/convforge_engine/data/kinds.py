"""Tells what a file is: by its first bytes where a format has a signature, else by its suffix."""

import re
from typing import Literal, cast

from convforge_engine.data.members import Member

Kind = Literal[
    "image", "table", "npy", "idx", "parquet", "cifar", "zip", "tar", "gzip", "bzip2", "xz", "other"
]

_SIGNATURES = re.compile(
    rb"(?P<tar>.{257}ustar(\x0000|  \x00))"
    rb"|(?P<image>\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0"
    rb"|....ftyp(hei[cxms]|hev[cx]|mif1|msf1|avi[fs])|\0\0\0\x0cjP  )"
    rb"|(?P<zip>PK(\x03\x04|\x05\x06))|(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9]1AY)"
    rb"|(?P<xz>\xfd7zXZ\0)|(?P<npy>\x93NUMPY)|(?P<parquet>PAR1)"
    rb"|(?P<idx>\0\0[\x08\x09\x0b-\x0e][\x01-\x04])",
    re.DOTALL,
)
_SUFFIXES: dict[Kind, str] = {
    # With formats that cannot be decoded, so that such files are reported.
    "image": "jpg jpeg jpe jfif png apng gif webp bmp dib tif tiff heic heif hif avif ppm pgm pbm "
    "pnm jp2 j2k ico tga qoi mpo jxl svg psd exr dcm dng cr2 cr3 nef arw raf orf rw2",
    "table": "csv tsv tab txt jsonl xlsx xlsm",
    "cifar": "bin",
    "zip": "zip npz",
    "tar": "tar tgz",
    "npy": "npy",
    "parquet": "parquet",
    # Zips inside, but not what the upload is about.
    "other": "docx pptx odt ods odp pages numbers key epub jar whl pt pth ckpt keras",
}
_BY_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_CIFAR_NAME = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin", re.IGNORECASE)


def is_image_suffix(suffix: str) -> bool:
    return _BY_SUFFIX.get(suffix) == "image"


def kind_of(member: Member) -> Kind:
    named = _BY_SUFFIX.get(member.suffix)
    if named == "image" or named == "other" or member.suffix in ("xlsx", "xlsm"):
        return named or "other"
    if _CIFAR_NAME.fullmatch(member.base):  # its first pixels can look like any signature
        return "cifar"
    if match := _SIGNATURES.match(member.read(265)):
        return cast(Kind, match.lastgroup)
    if named == "cifar" and member.size % 3073 and member.size % 3074:
        return "other"
    return named or "other"
