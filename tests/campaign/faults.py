"""The faults of a campaign. Each returns what it did, or None if its target does not exist yet."""

import contextlib

import psutil


def job_processes(lab):
    """All that the product runs. An sshd's own child for a connection is not the product's."""
    found = []
    for machine in lab.machines:
        for process in machine.processes():
            with contextlib.suppress(psutil.Error):
                if not process.name().startswith("sshd"):
                    found.append((machine, process))
    return found


def _signal(lab, random, name, is_target, act):
    targets = []
    for machine, process in job_processes(lab):
        with contextlib.suppress(psutil.Error):
            if is_target(process):
                targets.append((machine, process))
    if targets:
        machine, process = random.choice(targets)
        with contextlib.suppress(psutil.NoSuchProcess):
            act(process)
            return f"{name} on {machine.name}"
    return None


def _is_rank(process):
    return process.cmdline()[4:5] == ["exo_jupyter.rank"]


def kill_rank(lab, random):
    return _signal(lab, random, "killed a rank", _is_rank, psutil.Process.kill)


def freeze_rank(lab, random):
    return _signal(lab, random, "froze a rank", _is_rank, psutil.Process.suspend)


def kill_mpirun(lab, random):
    return _signal(lab, random, "killed mpirun", lambda each: each.name() == "prterun", psutil.Process.kill)


def kill_daemon(lab, random):
    return _signal(lab, random, "killed prted", lambda each: each.name() == "prted", psutil.Process.kill)


def kill_reaper(lab, random):
    def keeps_a_rank(process):
        return any(map(_is_rank, process.children()))

    return _signal(lab, random, "killed a reaper", keeps_a_rank, psutil.Process.kill)


def kill_agent(lab, random):
    def is_remote_agent(process):
        return process.cmdline()[3:5] == ["exo_jupyter.agent", "--remote"]

    return _signal(lab, random, "killed an agent", is_remote_agent, psutil.Process.kill)


def cut_off_host(lab, random):
    machine = random.choice(lab.workers)
    lab.partition(machine)
    return f"cut {machine.name} off"


def cut_link(lab, random):
    """Both still reach the desk."""
    one, other = random.sample(lab.workers, 2)
    lab.partition(one, other)
    return f"parted {one.name} and {other.name}"


def power_off(lab, random):
    machine = random.choice(lab.workers)
    machine.power_off()
    return f"powered {machine.name} off"


def faults_of(transport):
    """By name. What starts the ranks differs, and so what there is to kill."""
    starters = (kill_reaper, kill_agent) if transport == "encrypted" else (kill_mpirun, kill_daemon)
    faults = (kill_rank, freeze_rank, *starters, cut_off_host, cut_link, power_off)
    return {fault.__name__: fault for fault in faults}
