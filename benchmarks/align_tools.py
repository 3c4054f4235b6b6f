"""`align` and its rivals, each as a function of a pair and a device.

Each prepares what it needs, and returns the work to be timed. That returns a function that gives
the displacement as ours is. The rivals are optional installs, and take their usual settings.
"""

import functools
import tempfile

import numpy as np
from skimage import color


def ours(pair, device):
    from pullback.align import align

    places = {"fixed_affine": pair.fixed_affine, "moving_affine": pair.moving_affine}

    def work():
        result = align(pair.fixed, pair.moving, device=device, **places)
        return lambda: result.displacement

    return work


def _plain(pair):
    """Each image in grey from 0 to 1, with x first in ITK's way, and its affine."""
    for pixels, affine in (pair.fixed, pair.fixed_affine), (pair.moving, pair.moving_affine):
        if affine is None:
            pixels, affine = (color.rgb2gray(pixels) if pixels.ndim == 3 else pixels).T, np.eye(3)
        yield np.float32((pixels - np.float32(pixels.min())) / np.ptp(np.float32(pixels))), affine


def _geometry(affine):
    spacing = np.linalg.norm(affine[:-1, :-1], axis=0)
    return affine[:-1, -1].tolist(), spacing.tolist(), affine[:-1, :-1] / spacing


def _displacement(pair, positions):
    """From each fixed pixel's index into the moving array of `_plain`, as (*shape, rank)."""
    shifts = np.moveaxis(positions, -1, 0) - np.indices(positions.shape[:-1])
    return shifts.transpose(0, 2, 1) if pair.fixed_affine is None else shifts[::-1]


def _from_world(pair, vectors):
    (_, fixed), (_, moving) = _plain(pair)
    here = np.moveaxis(np.indices(vectors.shape[:-1]), 0, -1) @ fixed[:-1, :-1].T + fixed[:-1, -1]
    return _displacement(
        pair, (here + vectors - moving[:-1, -1]) @ np.linalg.inv(moving)[:-1, :-1].T
    )


def fireants(pair, device):
    """Its affine and greedy stages by local correlation, with the images already on the device."""
    import SimpleITK
    import torch
    from fireants.io import BatchedImages, Image
    from fireants.registration.affine import AffineRegistration
    from fireants.registration.greedy import GreedyRegistration

    images = []
    for pixels, affine in _plain(pair):
        image, (origin, spacing, direction) = (
            SimpleITK.GetImageFromArray(pixels.T),
            _geometry(affine),
        )
        image.SetOrigin(origin)
        image.SetSpacing(spacing)
        image.SetDirection(direction.ravel().tolist())
        images.append(BatchedImages([Image(image, device=device)]))
    shared = {"cc_kernel_size": 5, "progress_bar": False}

    def work():
        rough = AffineRegistration(
            [4, 2], [100, 50], *images, optimizer_lr=3e-3, init_rigid="cof", **shared
        )
        rough.optimize()
        matrix = rough.get_affine_matrix().detach()
        fine = GreedyRegistration([4, 2, 1], [100, 100, 20], *images, init_affine=matrix, **shared)
        fine.optimize()
        if device != "cpu":
            torch.cuda.synchronize()
        return functools.partial(displacement, fine)

    def displacement(found):
        grid = found.get_warped_coordinates(*images).detach()[0].cpu().numpy()
        grid = np.moveaxis(grid.T, 0, -1)
        return _displacement(pair, (grid + 1) / 2 * (np.array(images[1].shape[:1:-1]) - 1))

    return work


def ants(pair, _):
    """SyN: an affine stage and a symmetric field, by mutual information."""
    import ants

    images = [ants.from_numpy(pixels, *_geometry(affine)) for pixels, affine in _plain(pair)]
    folder = tempfile.TemporaryDirectory()

    def displacement(transforms):
        path = ants.apply_transforms(*images, transforms, compose=f"{folder.name}/all")
        return _from_world(pair, ants.image_read(path).numpy())

    def work():
        found = ants.registration(*images, "SyN", outprefix=f"{folder.name}/")
        return functools.partial(displacement, found["fwdtransforms"])

    return work


def elastix(pair, _):
    """Its default maps for an affine stage and a B-spline."""
    import itk

    images, maps, folder = [], itk.ParameterObject.New(), tempfile.TemporaryDirectory()
    for pixels, affine in _plain(pair):
        image, (origin, spacing, direction) = (
            itk.image_from_array(pixels.T.copy()),
            _geometry(affine),
        )
        image.SetOrigin(origin)
        image.SetSpacing(spacing)
        image.SetDirection(itk.matrix_from_array(np.ascontiguousarray(direction)))
        images.append(image)
    for name in ("affine", "bspline"):
        stage = maps.GetDefaultParameterMap(name)
        stage["AutomaticTransformInitialization"] = ["true"]
        maps.AddParameterMap(stage)

    def displacement(found):
        field = itk.transformix_deformation_field(images[1], found, output_directory=folder.name)
        return _from_world(pair, np.moveaxis(itk.array_from_image(field).T, 0, -1))

    def work():
        _, found = itk.elastix_registration_method(*images, parameter_object=maps)
        return functools.partial(displacement, found)

    return work


def dis(pair, _):
    """OpenCV's best preset, taken on to full resolution, which is more accurate still."""
    import cv2

    cv2.setNumThreads(1)
    finder = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    finder.setFinestScale(0)
    images = [(255 * pixels.T + 0.5).astype(np.uint8, "C") for pixels, _ in _plain(pair)]

    def work():
        flow = finder.calc(*images, None)
        return lambda: np.moveaxis(flow, -1, 0)

    return work


TOOLS = {
    "pullback": (ours, "pullback"),
    "FireANTs": (fireants, "fireants"),
    "ANTs SyN": (ants, "ants"),
    "elastix": (elastix, "itk"),
    "OpenCV DIS": (dis, "cv2"),
}
"""Each with the module that it needs."""
