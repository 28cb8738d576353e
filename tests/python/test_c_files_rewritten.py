"""Files that another tool rewrote, or that are damaged: C takes those that Python takes."""

import json
import random

import pytest
import torch
from c_files import as_in_c, read_in_c
from oracle import make_weight

import nibblemm as nm

ODD_NAME = 'é/\\"\n\0€😀'


@pytest.fixture
def saved(tmp_path):
    """A file's path, header and data."""
    path = tmp_path / "weights.safetensors"
    w = make_weight("w4a16-g32-zp", 3, 6, perm=torch.randperm(6))
    nm.save(path, {"w": w, ODD_NAME: nm.stack([make_weight("nvfp4", 1, 2)] * 2)})
    whole = path.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    return path, whole[8:end], whole[end:]


def refusal(path, header, data):
    """C's message, or None if it takes the file. Python must agree."""
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    try:
        wanted = as_in_c(nm.load(path))
    except ValueError:
        with pytest.raises(ValueError, match=path.name) as caught:
            read_in_c(path)
        return str(caught.value)
    assert read_in_c(path).weights == wanted
    return None


@pytest.mark.parametrize("style", [{"indent": "\t"}, {"ensure_ascii": False, "sort_keys": True}])
def test_another_order_with_no_alignment(saved, style):
    path, header, data = saved
    old, moved = json.loads(header), b"?"
    new = {"byte": {"data_offsets": [0, 1], "shape": [], "dtype": "BOOL"}}
    for name, entry in reversed(old.items()):
        if "data_offsets" in entry:
            start, moved = len(moved), moved + data[slice(*entry["data_offsets"])]
            entry["data_offsets"] = [start, len(moved)]
        new[name] = entry
    assert refusal(path, b" " + json.dumps(new, **style).encode() + b"\r\n", moved) is None


def with_tensor(dtype, shape, more=b""):
    entry = b'{"x":{"dtype":"%s","shape":%s,"data_offsets":[0,0]%s},' % (dtype, shape, more)
    return b"{", entry


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"w.codes"', rb'"\u0077\u002Ecodes"', None),
        (b"/", rb"\/", None),
        (b'"w.n":"3"', b'"w.n":"9","w.n":"003"', None),
        (b'"w4a16-g32-zp"', b'"W4A16-G32-ZP"', None),
        (b'"w.members"', b'"other"', None),
        (b"codes scales zeros", rb" zeros\tscales  codes codes", None),
        (b'"w.k"', b'"v.tied_to":"absent","w.tied_to":"w","w.k"', None),
        (b"{", b'{"w.codes":{"dtype":"F4","shape":[1],"data_offsets":[9,2]},', None),
        (*with_tensor(b"F6_E2M3", b"[4611686018427387904,0]"), None),
        (*with_tensor(b"C64", b"[0]", b',"a":[-1.5e+3,{"":null},true,false,"]"]'), None),
        (*with_tensor(b"U8", b"[0]", b',"a":' + b"[" * 125 + b"]" * 125), None),
        (*with_tensor(b"U8", b"[0]", b',"a":' + b"[" * 126 + b"]" * 126), "nested over 127"),
        (*with_tensor(b"U8", b"[0]", b',"a":1.'), "needs a value"),
        (*with_tensor(b"U8", b"[0]", b',"shape":[0]'), '"x": it gives its shape twice'),
        (*with_tensor(b"U8", b"[0.0]"), '"x": the header\'s JSON needs a whole number'),
        (*with_tensor(b"U8", b"[-0]"), "a whole number"),
        (*with_tensor(b"U8", b"[00]"), "needs ',' or ']'"),
        (*with_tensor(b"U8", b"[0,]"), "a whole number"),
        (*with_tensor(b"U8", b"[0,18446744073709551616]"), "a whole number"),
        (*with_tensor(b"U8", b"[4294967296,4294967296]"), '"x": its shape is too large'),
        (*with_tensor(b"U8", b"[2]"), '"x": its dtype and shape need 2 bytes'),
        (*with_tensor(b"F4", b"[1]"), "no whole number of bytes"),
        (*with_tensor(b"U4", b"[0]"), '"x": the dtype "U4" is unknown'),
        (b"{", b'{"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},', "must not overlap"),
        (b"{", b'{"x":{"dtype":"U8","shape":[0],"data_offsets":[0,0,0]},', "3 data_offsets"),
        (b"{", b'{"x":{"dtype":"U8","shape":[0]},', '"x": it has no data_offsets'),
        (b"{", b'{"__metadata__":null,', "__metadata__ twice"),
        (b"{", b"\xef\xbb\xbf{", "needs '{' at its byte 0"),
        (b"]}}", b"]}}\0", "needs to end"),
        *((b"/", bad, "UTF-8") for bad in (b"\xc0\x80", b"\xe0\x9f\xbf", b"\xed\xa0\x80", b"\xc3")),
        *((b"/", bad, "escape") for bad in (rb"\ud800", rb"\udc00", rb"\u12", rb"\x41")),
        (b"/", b"\t", "the end of a string"),
        (b'"w.n":"3"', b'"w.n":3', '"w.n": the header\'s JSON needs a string'),
        (b'"w.n":"3"', b'"w.n":"+3"', '"w": the metadata gives n as "+3"'),
        (b'"w.n":"3"', b'"w.n":"%s"' % (b"9" * 30), "N and K must be from 1"),
        (b'"w.n":"3"', b'"w.n":"4"', '"w.codes": its shape is [3, 3]; it must be [4, 3]'),
        (b'"w.k":"6",', b"", 'gives k as ""'),
        (b'version":"2"', b'version":"3"', 'version is "3"'),
        (b"format_version", b"version", "not a nibblemm file"),
        (b'"w.scheme"', b'"other"', "the metadata has no scheme"),
        (b"g32-zp", b"g32-zp-s48", '"w": scheme:'),
        (b"g32-zp", b"g32", '"w.zeros": the weight\'s scheme has no such member'),
        (b'"w.perm"', b'"w.low_rank"', '"w.low_rank": it is a member that is unknown'),
        (b'"w.perm"', b'"perm"', '"w": its member "perm" is missing'),
        (b"zeros perm", b"zeros", '"w.perm": it is not among'),
        (b"zeros perm", b"zeros perm rank", '"rank" is unknown'),
        (b'"I32"', b'"U32"', '"w.perm": it is U32; it must be int32'),
        (b'"BF16"', b'"I16"', '"w.scales": it is I16'),
        (b'"shape":[6]', b'"shape":[1,6]', "its shape is [1, 6]; it must be [6]"),
    ],
)
def test_a_changed_header(saved, old, new, message):
    path, header, data = saved
    assert old in header
    said = refusal(path, header.replace(old, new, 1 if old == b"{" else -1), data)
    assert message in said if message else said is None


def test_changed_data(saved):
    path, header, data = saved
    assert "1 bytes follow its last tensor" in refusal(path, header, data + b"\0")
    assert '"w.zeros": it ends at byte' in refusal(path, header, data[:-5])
    start, end = json.loads(header)["w.perm"]["data_offsets"]
    no_perm = data[:start] + bytes(end - start) + data[end:]
    assert 'the weight "w": perm: element 1 is 0' in refusal(path, header, no_perm)


def test_random_damage(saved):
    path, header, data = saved
    draw, taken = random.Random(0), 0
    for _ in range(400):
        parts = [bytearray(header), bytearray(data)]
        part = parts[draw.random() < 0.2]
        at = draw.randrange(len(part))
        part[at : at + draw.randrange(2)] = draw.choices(header + b"\xff\x7f", k=draw.randrange(2))
        taken += refusal(path, *parts) is None
    assert 40 < taken < 360
