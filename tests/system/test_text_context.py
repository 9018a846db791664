"""A char waveform names a context as text, over both protocols."""

import sys
from contextlib import closing

import pytest
import toy_machine

from beamtwin.agent.pv.client import PVClient
from beamtwin.agent.pv.machine_state import MachineState

DATABASE = """
record(waveform, "ION") { field(FTVL, CHAR) field(NELM, 40) field(INP, [72, 50, -62, -70, 0]) field(PINI, YES) }
"""
PVA_SERVER = """
import sys
from p4p.nt import NTScalar
from p4p.server import Server
from p4p.server.thread import SharedPV
with Server([{"ION": SharedPV(nt=NTScalar("ab"), initial=[72, 50, -62, -70, 0])}]):
    print("Serving", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("pv", ["ION", "pva://ION"])
def test_char_waveform_context_is_text(harness, epics_base, monkeypatch, pv):
    if pv == "ION":
        harness.start_soft_ioc(DATABASE)
        harness.get(pv)  # libca reads its timeout now, before the client shortens it
        monkeypatch.setenv("EPICS_CA_CONN_TMO", "30")  # restores the variable
    else:
        pytest.importorskip("p4p", reason="needs the pva extra")
        harness.start_process("machine", [sys.executable, "-c", PVA_SERVER], "machine", "Serving")

    async def read_context():
        with closing(PVClient()) as client:
            readings = await client.read_pvs([pv], timeout=15)
        return MachineState(toy_machine.create_config({"context": pv})).get_context(readings)

    assert harness.network.run_coroutine(read_context()) == f"{pv} = 'H2º'"
