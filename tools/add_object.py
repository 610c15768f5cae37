"""Make a mesh into an object that every script takes as --task NAME.

    python tools/add_object.py duck.obj --name duck --size 0.07

It writes objects/NAME in the working folder, with a preview.png that you should look at.
"""

import json
import math
import os
import sys
import tempfile
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import tyro
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import evaluate
import teacher_sac
from evaluate import Camera, Grasp, InputError, LiftEnv, ObjectSpec, require, tell

if TYPE_CHECKING:
    from object_pose import Rest
    from trimesh import Trimesh

LIMITS = {"size": (0.01, 0.3), "mass": (0.005, 3)}
MAX_HEIGHT = 0.2  # the fingertips start 2 cm above this
REPORTED_TRIES = 100
MIN_SHARE_LIFTED = 0.5
PREVIEW_SIZE = 300


@dataclass
class Args:
    mesh: tyro.conf.Positional[Path]
    """an OBJ, STL or GLB file, in any unit"""
    name: str
    """letters, digits, - and _"""
    size: float
    """the longest side of the real object, in metres"""
    mass: float = 0.1
    """in kilograms"""
    colour: tuple[float, float, float] = (0.9, 0.1, 0.1)
    """red, green and blue from 0 to 1; by default the cube's. The file's materials are not used"""
    up: Literal["auto", "x", "y", "z", "-x", "-y", "-z"] = "auto"
    """the file's axis that points up when the object is put down, as --up=-y"""


def check_flags(args: Args) -> Path:
    """The folder to write."""
    for package in ("trimesh", "fast_simplification"):
        require(find_spec(package), "adding an object needs `pip install '.[objects]'`")
    rule = "at most 64 letters, digits, - and _, and start with a letter or a digit"
    require(evaluate.OBJECT_NAME.fullmatch(args.name), f"--name must be {rule}")
    require(
        args.name not in evaluate.VERSION_1_OBJECTS,
        f"{args.name} is built in; choose another --name",
    )
    evaluate.check_limits(args, LIMITS)
    require(
        all(0 <= value <= 1 for value in args.colour), "--colour takes three numbers from 0 to 1"
    )
    darkest = evaluate.MIN_BRIGHTNESS
    require(max(args.colour) >= darkest, f"--colour must reach {darkest} in one channel")
    folder = Path("objects", args.name)
    require(not os.path.lexists(folder), f"{folder} exists; remove it, or choose another --name")
    home = folder.parent if os.path.lexists(folder.parent) else Path.cwd()
    require(home.is_dir() and os.access(home, os.W_OK), f"cannot write to {home}")
    return folder


def make_object(args: Args) -> tuple[ObjectSpec, Rest, list[teacher_sac.Take]]:
    """The object, how it came to rest, and the demonstrator's tries at lifting it."""
    import object_mesh
    import object_pose

    mesh = object_mesh.read_mesh(evaluate.user_path(args.mesh), args.size)
    looks = object_mesh.seen_shape(mesh)
    parts = object_mesh.convex_parts(mesh)
    unposed = ObjectSpec(
        name=args.name,
        mass=args.mass,
        rest_height=0,
        colour=list(args.colour),
        looks=object_mesh.as_obj([looks]),
        looks_offset=[0, 0, 0],
        collision=object_mesh.as_obj(parts),
        grasp=Grasp([0, 0, 0], 0, math.pi),
    )
    y_is_up = args.mesh.suffix.lower() == ".glb"  # by that format's standard
    rest = object_pose.find_rest(unposed, parts, args.up, y_is_up)
    try:
        spec, takes = with_grasp(unposed, looks, parts, rest)
    except InputError as error:
        given = f"{args.mesh} at --size {args.size:g} with --up={rest.up}"
        raise InputError(f"the hand cannot lift {given}: {error}") from None
    return spec, rest, takes


def with_grasp(
    spec: ObjectSpec, looks: Trimesh, parts: list[Trimesh], rest: Rest
) -> tuple[ObjectSpec, list[teacher_sac.Take]]:
    """The object turned into its resting pose, and the demonstrator's tries at its best grasp."""
    import object_grasp
    from object_mesh import as_obj

    def at_rest(mesh: Trimesh) -> Trimesh:
        return type(mesh)(rest.rotation.apply(mesh.vertices.copy()), mesh.faces, process=False)

    parts = [at_rest(part) for part in parts]
    height = rest.height + max(part.bounds[1, 2] for part in parts)
    require(
        height <= MAX_HEIGHT, f"it stands {height:.2f} m tall, and {MAX_HEIGHT} fits under the hand"
    )
    lowest_reach = evaluate.WORKSPACE_LOW[2] - object_grasp.FINGER_BELOW_TIPS
    require(height > lowest_reach + object_grasp.MIN_GRIP_DEPTH, "it lies too flat for the fingers")

    posed: Any = replace(
        spec,
        rest_height=round(rest.height, 5),
        looks=as_obj([at_rest(looks)]),
        collision=as_obj(parts),
    )
    grasp = object_grasp.find_grasp(posed, parts)
    require(grasp, "no part of it fits between the fingers, which open to 8 cm")
    posed = replace(posed, grasp=grasp)
    with object_grasp.demonstrator_env(posed) as env:  # on poses that played no part in the choice
        takes = object_grasp.demonstrations(env, REPORTED_TRIES, evaluate.REPORTING_SEED)
    share = object_grasp.share_held(takes)
    require(
        share >= MIN_SHARE_LIFTED,
        f"its best grasp holds {spec.mass:g} kg in only {share:.0%} of tries",
    )
    return posed, takes


def preview(spec: ObjectSpec, take: teacher_sac.Take) -> Figure:
    distance = 0.3 + 4 * spec.rest_height
    closing_step = next(step for step, action in enumerate(take["actions"]) if action[-1] < -0.5)
    panels = {
        "at rest": (spec, 0),
        "its collision shape": (replace(spec, looks=spec.collision), 0),  # type: ignore[arg-type]
        "the demonstrator's grasp": (spec, closing_step + 1),
        "what a policy sees": (spec, 0),
    }
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    for axes, (title, (shown, step)) in zip(
        figure.subplots(1, len(panels)), panels.items(), strict=True
    ):
        with LiftEnv(shown, cams=1) as env:
            env.reset()
            teacher_sac.set_simulator_state(env, take["states"][step])
            x, y, z, _ = env.object_pose()
            close_up = Camera(azimuth=30, elevation=20, distance=distance, fov=35, x=x, y=y, z=z)
            image = env.photograph(close_up.matrices(), PREVIEW_SIZE)
            axes.imshow(env.observe()["images"][0] if title == "what a policy sees" else image)
        axes.set(title=title, xticks=[], yticks=[])
    return figure


def write_object(spec: ObjectSpec, picture: Figure, about: str, folder: Path) -> None:
    description = {
        "format_version": evaluate.OBJECT_VERSION,
        "about": about,
        "mass": spec.mass,
        "rest_height": spec.rest_height,
        "colour": spec.colour,
        "looks": {"mesh": "looks.obj"},
        "collision": {"mesh": "collision.obj"},
        "grasp": spec.grasp._asdict(),
    }
    assert isinstance(spec.looks, bytes) and isinstance(spec.collision, bytes)
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as hidden:
        partial = Path(hidden, folder.name)  # so that the folder appears whole or not at all
        partial.mkdir()
        (partial / "object.json").write_text(json.dumps(description, indent=2) + "\n")
        (partial / "looks.obj").write_bytes(spec.looks)
        (partial / "collision.obj").write_bytes(spec.collision)
        picture.savefig(partial / "preview.png", dpi=100)
        partial.rename(folder)


def main(args: Args) -> None:
    folder = check_flags(args)
    spec, rest, takes = make_object(args)
    held = [take for take in takes if take["rewards"][-1] > 0]
    about = f"Made from {args.mesh.name}, with its longest side {args.size:g} m."
    write_object(spec, preview(spec, held[0]), about, folder)

    pose = "stays up" if rest.stayed_up else "falls over, and is used as it lies"
    tell(f"Put down with the file's {rest.up} axis up, it {pose}. Another --up changes that.")
    tell(f"The scripted demonstrator lifts it in {len(held)} of {len(takes)} tries.")
    tell(
        f"Look at {folder / 'preview.png'}, then train with: python teacher_sac.py --task {args.name}"
    )


if __name__ == "__main__":
    evaluate.run_script(lambda: main(tyro.cli(Args, description=__doc__)))
