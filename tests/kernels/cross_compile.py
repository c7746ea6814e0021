"""Print the assembly of kernels for a CPU that this is not: python -m tests.kernels.cross_compile ISA PREFIX MODEL...

Nothing is run.
"""

import re
import sys
from unittest.mock import MagicMock

import llvmlite.binding as llvm

from dotspec.kernels import isa


def main(name, prefix, *models):
    (isa.ISA,) = (each for each in isa.ALL if each.name == name)

    import dotspec
    from dotspec.kernels import kernel as kernel_module
    from dotspec.kernels import tape

    builds = {}
    kernel_module.machine_code = lambda name, build: builds.setdefault(name, build) and 0
    tape.Pool = MagicMock()
    for model in models:
        dotspec.load(model).logits([1, 2])

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in isa.ISA.features)
    triple = f"{'aarch64' if 'neon' in isa.ISA.features else 'x86_64'}-unknown-linux-gnu"
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features, opt=3)
    for kernel, build in builds.items():
        if kernel.startswith(prefix):
            text = str(build())
            module = llvm.parse_assembly(re.sub(r'"target-(cpu|features)"="[^"]*"', "", text))
            module.triple, module.data_layout = triple, str(machine.target_data)
            module.verify()
            print(f"KERNEL {kernel}\n{machine.emit_assembly(module)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
