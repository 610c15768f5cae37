"""Turn a mesh file into an object's two shapes: one that is seen, and one that collides."""

import io
import logging
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path

import fast_simplification
import numpy as np
import pybullet
import trimesh
from trimesh import Trimesh

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from evaluate import PROCESS_START, InputError, become_worker, require

FORMATS = ("obj", "stl", "glb")
MAX_FILE_MB = 200
MAX_FACES = 2_000_000
SEEN_FACES = 800  # a frame is 84 pixels wide, and every face costs time in each one
DECOMPOSED_FACES = 5000
MIN_THICKNESS = 0.002  # as a share of the longest side
DECOMPOSITION = {"resolution": 200_000, "concavity": 0.004, "depth": 6, "maxNumVerticesPerCH": 32}
CONVEX_SHARE = 0.95  # a closed mesh that fills this much of its hull needs no decomposition
HULL_FACES = 100


def read_mesh(path: Path, size: float) -> Trimesh:
    """The file's triangles, about their centre of mass, with `size` as their longest side."""
    kind = path.suffix.lower().removeprefix(".")
    require(kind in FORMATS, f"{path} is not an OBJ, STL or GLB file")
    require(path.is_file(), f"there is no file {path}")
    require(path.stat().st_size <= MAX_FILE_MB * 1e6, f"{path} is over {MAX_FILE_MB} MB")
    content = path.read_bytes()
    if kind == "obj" or is_text_stl(kind, content):  # whose names and comments have any encoding
        content = content.decode("ascii", "ignore").encode()

    logging.getLogger("trimesh").disabled = True
    try:
        # From memory, so that the file cannot make trimesh open the others that it names.
        scene = trimesh.load_scene(io.BytesIO(content), kind, skip_materials=True, process=False)
        loaded = scene.to_mesh()
    except Exception as error:  # a damaged file can fail anywhere in a parser
        raise InputError(f"{path} is damaged ({type(error).__name__})") from error

    faces = len(loaded.faces)
    require(faces > 0, f"{path} is damaged, or holds no faces")
    require(faces <= MAX_FACES, f"{path} has {faces} faces, and the limit is {MAX_FACES}")
    in_range = loaded.faces.min() >= 0 and loaded.faces.max() < len(loaded.vertices)
    require(in_range, f"{path} is damaged: a face has a vertex that is missing")
    require(np.isfinite(loaded.vertices).all(), f"{path} is damaged: a vertex is not finite")
    longest = loaded.extents.max()
    require(longest > 0, f"{path} has no extent; if it is compressed, export it without that")

    mesh = Trimesh((loaded.vertices - loaded.bounds[0]) * size / longest, loaded.faces)
    mesh.remove_unreferenced_vertices()
    spreads = np.linalg.svd(mesh.vertices - mesh.vertices.mean(axis=0), compute_uv=False)
    require(spreads[-1] > MIN_THICKNESS * spreads[0], f"{path} is flat, so it is not a solid")
    if mesh.volume < 0:  # inside out
        mesh.invert()
    mesh.apply_translation(-(mesh if mesh.is_volume else mesh.convex_hull).center_mass)
    return mesh


def is_text_stl(kind: str, content: bytes) -> bool:
    return kind == "stl" and b"endfacet" in content[:1000].lower()


def simplified(mesh: Trimesh, faces: int) -> Trimesh:
    if len(mesh.faces) <= faces:
        return mesh
    scale = mesh.extents.max()  # its thresholds suit a mesh of about unit size
    vertices, triangles = fast_simplification.simplify(
        mesh.vertices / scale, mesh.faces, target_count=faces
    )
    return Trimesh(scale * vertices, triangles)


def seen_shape(mesh: Trimesh) -> Trimesh:
    """PyBullet draws only a face's front, so unless the mesh is closed, each face is doubled."""
    coarse = simplified(mesh, SEEN_FACES)
    if mesh.is_volume:
        return coarse
    return Trimesh(coarse.vertices, np.vstack([coarse.faces, coarse.faces[:, ::-1]]), process=False)


def convex_parts(mesh: Trimesh) -> list[Trimesh]:
    hull = mesh.convex_hull
    if mesh.is_volume and mesh.volume > CONVEX_SHARE * hull.volume:
        return [simplified(hull, HULL_FACES).convex_hull]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "whole.obj").write_bytes(as_obj([simplified(mesh, DECOMPOSED_FACES)]))
        context = multiprocessing.get_context(PROCESS_START)
        try:
            with ProcessPoolExecutor(1, context, initializer=become_worker) as pool:
                pool.submit(decompose_quietly, folder).result()
        except BrokenExecutor:
            raise InputError("PyBullet's decomposition crashed on this mesh") from None
        scene = trimesh.load_scene(
            Path(folder, "parts.obj"), split_objects=True, group_material=False
        )
    parts = [part.convex_hull for part in scene.geometry.values() if len(part.vertices) > 3]
    require(parts, "PyBullet's decomposition finds no solid in this mesh")
    return parts


def decompose_quietly(folder: str) -> None:
    """In a process of its own, because V-HACD prints its progress from C."""
    os.chdir(folder)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    pybullet.vhacd("whole.obj", "parts.obj", "log.txt", **DECOMPOSITION)


def as_obj(parts: list[Trimesh]) -> bytes:
    """One OBJ file, in which each part is an object of its own."""
    lines = []
    first_vertex = 1
    for index, part in enumerate(parts):
        lines.append(f"o part{index}")
        lines += [f"v {x:.6f} {y:.6f} {z:.6f}" for x, y, z in part.vertices]
        lines += [f"f {a} {b} {c}" for a, b, c in part.faces + first_vertex]
        first_vertex += len(part.vertices)
    return "\n".join([*lines, ""]).encode()
