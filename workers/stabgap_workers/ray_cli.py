"""Ray's command line, able to add a node that stays on loopback.

The variable that keeps Ray on loopback also makes `ray start --address` take Linux for Windows and
refuse. Only that check is told otherwise; the node still reads the variable, and binds loopback.
"""

from types import SimpleNamespace

from ray.scripts import scripts


def main() -> None:
    constants = vars(vars(scripts)["ray_constants"]) | {"ENABLE_RAY_CLUSTER": True}
    vars(scripts)["ray_constants"] = SimpleNamespace(**constants)
    scripts.main()


if __name__ == "__main__":
    main()
