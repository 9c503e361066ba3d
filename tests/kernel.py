"""A real ipykernel, driven as a front end drives it."""

import json
import os
import re
import subprocess
import tempfile
import textwrap
import time
import uuid
from dataclasses import dataclass, field

from jupyter_client.manager import KernelManager

ANSI = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Reply:
    status: str = ""
    number: int = 0
    messages: list = field(default_factory=list)

    def of(self, *kinds):
        return [m["content"] for m in self.messages if m["msg_type"] in kinds]

    @property
    def printed(self):
        return "".join(content["text"] for content in self.of("stream"))

    @property
    def traceback(self):
        return ANSI.sub(
            "", "\n".join(line for error in self.of("error") for line in error["traceback"])
        )

    @property
    def panels(self):
        """Each state of this cell's panel, in order."""
        own = [content.get("transient") for content in self.of("display_data")]
        shown = [
            c for c in self.of("display_data", "update_display_data") if c.get("transient") in own
        ]
        return [c["data"] for c in shown if c["data"].get("text/plain", "").startswith("autograd:")]

    @property
    def statuses(self):
        """The messages of progress, in order."""
        shown = (c["data"] for c in self.of("display_data", "update_display_data"))
        return [d["text/plain"] for d in shown if d.get("text/html", "").startswith("<p role")]

    @property
    def text(self):
        return " ".join(self.panels[-1]["text/plain"].split())


class Kernel:
    def __init__(self, folder):
        # Two workers that look for free ports at the same time may find the same ones.
        sockets = {"transport": "ipc", "ip": os.path.join(tempfile.gettempdir(), uuid.uuid4().hex)}
        self.manager = KernelManager(**(sockets if os.name == "posix" else {}))
        self.manager.start_kernel(
            stderr=subprocess.DEVNULL,
            cwd=str(folder),
            env=os.environ | {"IPYTHONDIR": str(folder / ".ipython")},
        )
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def restart(self):
        self.manager.restart_kernel(now=True)
        self.client.wait_for_ready(120)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def run(self, code, interrupt_at=None, answer=None, **options):
        """`interrupt_at` is a text: the kernel is interrupted once an output contains it."""
        reply = Reply()

        def collect(message):
            nonlocal interrupt_at
            message["received"] = time.monotonic()
            if message["msg_type"] not in ("status", "execute_input"):
                reply.messages.append(message)
                if interrupt_at and interrupt_at in str(message["content"]):
                    interrupt_at = None
                    self.manager.interrupt_kernel()

        def prompt(message):
            reply.messages.append(message)
            self.client.input(answer)

        code = textwrap.dedent(code).lstrip("\n") if code.startswith("\n ") else code
        options = {
            "stop_on_error": False,
            "allow_stdin": answer is not None,
            "timeout": 120,
        } | options
        try:
            done = self.client.execute_interactive(
                code, output_hook=collect, stdin_hook=prompt, **options
            )["content"]
        except TimeoutError:  # or each later test on a shared kernel would wait as long
            self.restart()
            raise TimeoutError(f"the kernel did not finish {code!r}") from None
        reply.status, reply.number = done["status"], done.get("execution_count")
        reply.payload, reply.content = done.get("payload"), done
        assert "ipy_autograd" not in reply.traceback or options.get("silent") or "%" in code, (
            reply.traceback
        )
        assert "Error in callback" not in reply.printed, reply.printed + reply.traceback
        return reply

    def ok(self, code, **options):
        reply = self.run(code, **options)
        assert reply.status == "ok" and not reply.of("error"), reply.traceback + reply.printed
        return reply

    def value(self, expression):
        """Evaluated outside the history."""
        wrapped = f"__import__('json').dumps({expression})"
        reply = self.run("", silent=True, user_expressions={"value": wrapped})
        result = reply.content["user_expressions"]["value"]
        assert result["status"] == "ok", result
        return json.loads(eval(result["data"]["text/plain"]))

    def fail(self, code, **options):
        """Run a cell that raises an autograd error. Returns the reply, with its report."""
        reply = self.run(code, **options)
        assert reply.panels, reply.traceback + reply.printed
        reply.report = self.report()
        reply.finding = reply.report["findings"][0]
        reply.replay = reply.report["replay"]
        return reply

    def report(self):
        return self.value("__import__('ipy_autograd').last_report().to_dict()")


def line_of(site):
    """The source of a site's innermost frame in a cell."""
    return site and [f for f in site["frames"] if f["cell"] is not None][-1]["source"].strip()


def place_of(site):
    frame = [f for f in site["frames"] if f["cell"] is not None][-1]
    return frame["cell"], frame["line"]
