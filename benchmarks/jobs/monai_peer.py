"""Benchmark jobs that use only MONAI's stock components and none of cvunet's."""

import time
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from job_runner import dispatch_job, time_call
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import compute_average_surface_distance, compute_hausdorff_distance
from monai.networks.nets import SwinUNETR, UNet

PATCH_SIZE, BATCH_SIZE, FOREGROUND_PATCH_COUNT = np.array([48, 48, 32]), 4, 3
WINDOW, WINDOW_BATCH_SIZE, OVERLAP = (96, 96, 96), 4, 0.25


def build_small_unet() -> UNet:
    return UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch")


def read_normalized_scan(path: Path | str) -> np.ndarray:
    scan = nib.load(path).get_fdata(dtype=np.float32)
    return (scan - scan.mean()) / scan.std()


def write_mask(logits: torch.Tensor, scan: str, mask: str) -> None:
    vessels = (logits[1] > logits[0]).numpy().astype(np.uint8)
    nib.Nifti1Image(vessels, nib.load(scan).affine).to_filename(mask)


def train_unet(dataset: str, weights: str, minutes: float) -> None:
    """Train the small U-Net for `minutes`, with linear warm-up and decay, and save `weights`."""
    cases = []
    for path in sorted(Path(dataset, "labelsTr").glob("*.nii.gz")):
        label = np.asarray(nib.load(path).dataobj) > 0
        scan = read_normalized_scan(
            Path(dataset, "imagesTr", path.name.replace(".nii.gz", "_0000.nii.gz"))
        )
        cases.append((scan, label, np.argwhere(label)))
    torch.manual_seed(0)
    rng, network = np.random.default_rng(0), build_small_unet()
    network.to(memory_format=torch.channels_last_3d)
    optimizer = torch.optim.AdamW(network.parameters())
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    started = time.monotonic()
    while (progress := (time.monotonic() - started) / 60 / minutes) < 1:
        optimizer.param_groups[0]["lr"] = 3e-3 * min(progress / 0.03 + 0.01, 1 - progress)
        patches = []
        for index in range(BATCH_SIZE):
            scan, label, vessels = cases[rng.integers(len(cases))]
            voxel = (
                rng.choice(vessels) if index < FOREGROUND_PATCH_COUNT else rng.integers(scan.shape)
            )
            start = np.clip(voxel - rng.integers(PATCH_SIZE), 0, scan.shape - PATCH_SIZE)
            box = tuple(map(slice, start, start + PATCH_SIZE))
            patches.append([scan[box], label[box]])
        batch = torch.from_numpy(np.array(patches, np.float32))
        optimizer.zero_grad()
        loss(network(batch[:, :1]), batch[:, 1:]).backward()
        optimizer.step()
    torch.save(network.state_dict(), weights)


def predict_unet(scan: str, weights: str, mask: str) -> None:
    network = build_small_unet().eval()
    network.load_state_dict(torch.load(weights, weights_only=True))
    with torch.inference_mode():
        image = torch.from_numpy(read_normalized_scan(scan))[None, None]
        logits = sliding_window_inference(image, WINDOW, WINDOW_BATCH_SIZE, network, OVERLAP)
    write_mask(logits[0], scan, mask)


def predict_swin(
    normalized: str, weights: str, window: list[int], overlap: float, mask: str
) -> dict[str, float]:
    """Time MONAI's sliding window, with axes in the (z, y, x) order of cvunet's training."""
    network = SwinUNETR(1, 2).eval()
    network.load_state_dict(torch.load(weights, weights_only=True))

    def predict_block() -> None:
        image = torch.from_numpy(nib.load(normalized).get_fdata(dtype=np.float32).T)[None, None]
        with torch.inference_mode():
            scores = sliding_window_inference(image, window, 1, network, overlap, "gaussian")
        write_mask(scores[0].permute(0, 3, 2, 1), normalized, mask)

    return {"seconds": time_call(predict_block)[1]}


def time_surface_distances(reference: str, prediction: str) -> dict[str, float]:
    spacing = nib.load(reference).header.get_zooms()
    masks = [
        torch.from_numpy(np.asarray(nib.load(path).dataobj) > 0)[None, None]
        for path in (prediction, reference)
    ]
    options = {"include_background": True, "spacing": list(map(float, spacing))}
    (asd, hd95), seconds = time_call(
        lambda: (
            compute_average_surface_distance(*masks, symmetric=True, **options),
            compute_hausdorff_distance(*masks, percentile=95, **options),
        )
    )
    return {"seconds": seconds, "asd": asd.item(), "hd95": hd95.item()}


if __name__ == "__main__":
    dispatch_job(train_unet, predict_unet, predict_swin, time_surface_distances)
