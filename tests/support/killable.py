"""`tune` with the stand-ins, as a program that can be killed."""

from fmhatune.build.compiler import Compiler
from fmhatune.cli.main import main
from fmhatune.devices.gpu import Gpu
from fmhatune.host import machine

if __name__ == "__main__":
    machine.cards = lambda: (machine.Card("NVIDIA Stand-in", "sm90", "580.1", "GPU-0", 80 * 2**30),)
    Compiler.entry_point, Compiler.fetch_fa4 = "support.standins:compile_into", lambda *_: None
    Gpu.worker_class = "support.standins:GpuWorker"
    main()
