"""Decoding of DICOM transfer syntaxes."""

import io
import struct
import zlib
from pathlib import Path

import gdcm
import numpy as np
import pydicom
import pytest
from dicom_files import edit_dicom, write_enhanced_file, write_numbered_series
from helpers import make_oblique_grid
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.io.images import read_volume

STUDY = Path("study")
SHAPE = (3, 33, 35)
RAMP = Volume(np.tensordot((700, 30, 20), np.indices(SHAPE), 1), make_oblique_grid(SHAPE))
# No installed library encodes HTJ2K. OpenJPH encoded this from `201 * np.arange(20).reshape(4, 5)`.
HTJ2K_CODESTREAM = bytes.fromhex(
    "ff4fff5100294000000000050000000400000000000000000000000500000004000000000000000000010f0101"
    "ff500008000200000009ff52000c00020001000104044001ff5c00072088888888ff90000a0000000000320001"
    "ff93c0002d20ff7f55eedbfc31ebdb7c03fa010800f9b600a0001540d8c71efb0018c0775600ffd9"
)


def store_frames(path, syntax, frames):
    dataset = pydicom.dcmread(path)
    dataset.add_new("PixelData", "OB", encapsulate(frames))
    dataset["PixelData"].is_undefined_length = True
    # pydicom does not write a standard syntax that is newer than its dictionary.
    dataset.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(path, dataset, implicit_vr=False, little_endian=True, force_encoding=True)


def encode_with_gdcm(path, syntax):
    reader, change = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(
        gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(str.__str__(syntax)))
    )
    codec = gdcm.JPEGLSCodec() if syntax == uid.JPEGLSNearLossless else gdcm.JPEGCodec()
    if syntax in (uid.JPEGExtended12Bit, uid.JPEGLSNearLossless):
        codec.SetLossless(False)
        codec.SetLossyError(2) if syntax == uid.JPEGLSNearLossless else codec.SetQuality(100)
        change.SetUserCodec(codec)
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer = gdcm.ImageWriter()
    writer.SetFileName("encoded.dcm")
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    encoded = pydicom.dcmread("encoded.dcm")
    frame_count = int(encoded.get("NumberOfFrames") or 1)
    frames = pydicom.encaps.generate_frames(encoded.PixelData, number_of_frames=frame_count)
    store_frames(path, syntax, list(frames))


def encode_native_syntax(path, syntax):
    dataset = pydicom.dcmread(path)
    dataset.PixelData = dataset.pixel_array.astype(
        "<u2" if syntax.is_little_endian else ">u2"
    ).tobytes()
    dataset.file_meta.TransferSyntaxUID = syntax
    list(dataset.iterall())  # raw elements keep their byte order
    pydicom.dcmwrite(path, dataset)


def encode_frames(path, syntax):
    frames = [
        frame.tobytes() for frame in pydicom.dcmread(path).pixel_array.reshape(-1, *SHAPE[1:])
    ]
    if syntax == "1.2.840.10008.1.2.8.1":
        frames = [zlib.compress(frame, wbits=-zlib.MAX_WBITS) for frame in frames]
    store_frames(path, syntax, frames)


ENCODERS = {
    uid.ImplicitVRLittleEndian: encode_native_syntax,
    uid.ExplicitVRBigEndian: encode_native_syntax,
    uid.DeflatedExplicitVRLittleEndian: encode_native_syntax,
    "1.2.840.10008.1.2.1.98": encode_frames,
    "1.2.840.10008.1.2.8.1": encode_frames,
    uid.RLELossless: encode_with_gdcm,
    uid.JPEGLossless: encode_with_gdcm,
    uid.JPEGLosslessSV1: encode_with_gdcm,
    uid.JPEGExtended12Bit: encode_with_gdcm,
    uid.JPEGLSLossless: encode_with_gdcm,
    uid.JPEGLSNearLossless: encode_with_gdcm,
    uid.JPEG2000Lossless: encode_with_gdcm,
    uid.JPEG2000: encode_with_gdcm,
}


def write_volume_files(volume, is_enhanced, **changes):
    paths = (
        [write_enhanced_file(STUDY / "a", volume)]
        if is_enhanced
        else write_numbered_series(STUDY, volume)
    )
    for path in paths:
        edit_dicom(path, **changes)
    return paths


@pytest.mark.parametrize("is_enhanced", [False, True])
@pytest.mark.parametrize("syntax", ENCODERS)
def test_read_volume_is_invariant_to_transfer_syntax(syntax, is_enhanced, capfd):
    volume = Volume(RAMP.array // 2, RAMP.grid)
    for path in write_volume_files(volume, is_enhanced, BitsStored=12, HighBit=11):
        ENCODERS[syntax](path, syntax)
        assert pydicom.dcmread(path).file_meta.TransferSyntaxUID == syntax
    capfd.readouterr()
    tolerance = 3 if syntax in (uid.JPEGExtended12Bit, uid.JPEGLSNearLossless) else 0
    array = read_volume(STUDY).array
    np.testing.assert_allclose(array, volume.array, atol=tolerance)
    assert array.dtype.isnative
    assert capfd.readouterr() == ("", "")


def encode_12_bit_jpeg(block_values):
    """Encode constant 8×8 blocks. GDCM's encoder would use a precision of 16 bits."""
    bits = ""
    for difference in np.diff(block_values.ravel(), prepend=2048).tolist():
        size = abs(difference).bit_length()
        amplitude = format(difference + (difference < 0) * (2**size - 1), f"0{size}b")[:size]
        bits += f"{size:05b}{amplitude}0"
    bits += "1" * (-len(bits) % 8)
    segments = {
        0xFFDB: bytes([0] + [8] * 64),
        0xFFC1: struct.pack(">BHH4B", 12, *(8 * np.array(block_values.shape)), 1, 1, 0x11, 0),
        # Five bits for each DC size, and one bit for the end of a block.
        0xFFC4: bytes([0, 0, 0, 0, 0, 16, *[0] * 11, *range(16), 0x10, 1, *[0] * 15, 0]),
        0xFFDA: bytes([1, 1, 0, 0, 63, 0]),
    }
    header = b"".join(
        struct.pack(">HH", key, len(body) + 2) + body for key, body in segments.items()
    )
    scan = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\x00")
    return b"\xff\xd8" + header + scan + b"\xff\xd9"


@pytest.mark.parametrize("is_enhanced", [False, True])
@pytest.mark.parametrize("is_signed", [False, True])
def test_12_bit_jpeg_is_inverted_and_rescaled_once_without_output(is_enhanced, is_signed, capfd):
    blocks = np.random.default_rng(0).integers(0, 4096, (4, 4))
    pixel_format = {"BitsStored": 12, "HighBit": 11, "PixelRepresentation": int(is_signed)}
    volume = RAMP.crop(np.s_[0:3, 0:32, 0:32])
    for path in write_volume_files(volume, is_enhanced, **pixel_format, RescaleSlope=0.5):
        edit_dicom(path, PhotometricInterpretation="MONOCHROME1")
        frames = [encode_12_bit_jpeg(blocks)] * (3 if is_enhanced else 1)
        store_frames(path, uid.JPEGExtended12Bit, frames)
    inverted = 4095 - blocks - 4096 * (is_signed & (blocks < 2048))
    expected = [np.kron(inverted, np.ones((8, 8))) / 2 - index * is_enhanced for index in range(3)]
    np.testing.assert_array_equal(read_volume(STUDY).array, expected)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("syntax", [uid.JPEGBaseline8Bit, "1.2.840.10008.1.2.4.55"])
def test_8_bit_jpeg_is_read(syntax):
    array = (RAMP.array // 16).astype(np.uint8)
    paths = write_volume_files(RAMP, False, BitsAllocated=8, BitsStored=8, HighBit=7)
    for path, plane in zip(paths, array, strict=True):
        options = {"quality": 100, "progressive": syntax != uid.JPEGBaseline8Bit}
        Image.fromarray(plane).save(content := io.BytesIO(), "JPEG", **options)
        store_frames(path, syntax, [content.getvalue()])
    np.testing.assert_allclose(read_volume(STUDY).array, array.astype(int), atol=2)


@pytest.mark.parametrize("is_enhanced", [False, True])
@pytest.mark.parametrize("syntax", [uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K])
def test_htj2k_is_read(syntax, is_enhanced):
    for path in write_volume_files(RAMP.crop(np.s_[0:3, 0:4, 0:5]), is_enhanced):
        store_frames(path, syntax, [HTJ2K_CODESTREAM] * (3 if is_enhanced else 1))
    plane = 201 * np.arange(20).reshape(4, 5)
    expected = [plane / 2 - index if is_enhanced else plane for index in range(3)]
    np.testing.assert_array_equal(read_volume(STUDY).array, expected)


def test_unsupported_transfer_syntax_is_named_in_error():
    for path in write_numbered_series(STUDY, RAMP):
        store_frames(path, uid.MPEG2MPML, [b"video."])
    with pytest.raises(
        CVUNetError, match=r"instance 1 has the transfer syntax MPEG2.*uncompressed"
    ):
        read_volume(STUDY)


@pytest.mark.parametrize(
    "syntax", [uid.JPEGExtended12Bit, uid.JPEGLSLossless, uid.JPEG2000Lossless]
)
def test_truncated_compressed_slice_is_rejected_without_path(syntax, recwarn, capfd):
    paths = write_volume_files(RAMP, False, BitsStored=12, HighBit=11)
    encode_with_gdcm(paths[1], syntax)
    paths[1].write_bytes(paths[1].read_bytes()[:-30])
    with pytest.raises(CVUNetError, match=r"instance 2 has damaged or truncated") as error:
        read_volume(STUDY)
    messages = [warning.message for warning in recwarn]
    assert paths[1].name not in f"{error.value}{messages}{capfd.readouterr()}"
