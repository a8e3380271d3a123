"""Threads, semaphores, files and facts about the CPU, from each operating system's own functions."""

from abc import ABC, abstractmethod

from tilewright.exporting.host.calls import allocate, c_string, call_c, call_c_int, release
from tilewright.jit import INT32, INT64, Builder, Index, Value
from tilewright.jit.host import linux, macos, windows

_FOR_EVER = -1


class System(ABC):
    """A thread, a semaphore or a file is one word, which is 0 if the system has refused it."""

    _SIGNAL_SET_WORDS = 16
    _SIG_SETMASK = 2

    def __init__(self, k: Builder) -> None:
        self.k = k

    def start_thread(self, function: Value, argument: Value) -> Value:
        """The thread starts with all signals blocked, so that they go to the program's own threads."""
        k = self.k
        thread = k.local(INT64, 1)
        all_signals = k.local(INT64, self._SIGNAL_SET_WORDS)
        callers_signals = k.local(INT64, self._SIGNAL_SET_WORDS)
        call_c(k, "sigfillset", all_signals.address)
        call_c(k, "pthread_sigmask", self._SIG_SETMASK, all_signals.address, callers_signals.address)
        error = call_c_int(k, "pthread_create", thread.address, 0, function, argument)
        call_c(k, "pthread_sigmask", self._SIG_SETMASK, callers_signals.address, 0)
        return k.select(error.equals(0), thread.load(0), 0)

    def join(self, thread: Value) -> None:
        call_c(self.k, "pthread_join", thread, 0)

    def yield_core(self) -> None:
        call_c(self.k, "sched_yield")

    def open_file(self, path: Value) -> Value:
        """A `FILE` to read from. The letter e keeps it from a program that another thread starts meanwhile."""
        return call_c(self.k, "fopen", path, c_string(self.k, "rbe"))

    def fill_at_random(self, word: Value) -> None:
        call_c(self.k, "getentropy", word, 8)

    @abstractmethod
    def new_semaphore(self) -> Value:
        """A semaphore whose count is 0."""

    @abstractmethod
    def wait(self, semaphore: Value) -> None: ...

    @abstractmethod
    def post(self, semaphore: Value) -> None: ...

    @abstractmethod
    def free_semaphore(self, semaphore: Value) -> None: ...

    @abstractmethod
    def usable_cores(self) -> Value:
        """The physical cores, or 0 if the system does not say."""

    @abstractmethod
    def has_dot_product(self) -> Value:
        """Whether this ARM CPU has that extension."""


class Linux(System):
    _SEMAPHORE_BYTES = 128
    _AFFINITY_WORDS = 128
    _LINE_BYTES = 64
    _PATH_BYTES = 96

    def new_semaphore(self) -> Value:
        semaphore = allocate(self.k, self._SEMAPHORE_BYTES)
        with self.k.when(~semaphore.equals(0)):
            call_c(self.k, "sem_init", semaphore, 0, 0)
        return semaphore

    def wait(self, semaphore: Value) -> None:
        # A signal ends the wait early.
        with self.k.repeat() as leave_if:
            leave_if(call_c_int(self.k, "sem_wait", semaphore).equals(0))

    def post(self, semaphore: Value) -> None:
        call_c(self.k, "sem_post", semaphore)

    def free_semaphore(self, semaphore: Value) -> None:
        call_c(self.k, "sem_destroy", semaphore)
        release(self.k, semaphore)

    def usable_cores(self) -> Value:
        """The cores that the process may use, within its container's quota."""
        k = self.k
        cores = self._cores_in_affinity()
        version_2 = self._two_numbers(c_string(k, "/sys/fs/cgroup/cpu.max"))
        version_1 = [
            self._two_numbers(c_string(k, f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us"))[0] for name in ("quota", "period")
        ]
        for quota, period in (version_2, version_1):
            allowed = (quota + period - 1) // k.maximum(period, 1)
            cores = k.select(quota > 0, k.minimum(cores, allowed), cores)
        return cores

    def has_dot_product(self) -> Value:
        return (call_c(self.k, "getauxval", linux.AT_HWCAP) & linux.HWCAP_ASIMDDP) > 0

    def _cores_in_affinity(self) -> Value:
        """A core is known by its first CPU. A CPU that /sys does not describe is a core of its own."""
        k = self.k
        most_cpus = 64 * self._AFFINITY_WORDS
        mask = k.local(INT64, self._AFFINITY_WORDS)
        seen = k.local(INT64, self._AFFINITY_WORDS)
        call_c(k, "memset", seen.address, 0, 8 * self._AFFINITY_WORDS)
        path = k.local(INT64, self._PATH_BYTES // 8)
        pattern = c_string(k, "/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list")
        has_mask = call_c_int(k, "sched_getaffinity", 0, 8 * self._AFFINITY_WORDS, mask.address).equals(0)
        with k.when(has_mask), k.loop(most_cpus) as cpu, k.when((mask.load(cpu // 64) >> cpu % 64 & 1) > 0):
            call_c(k, "snprintf", path.address, self._PATH_BYTES, pattern, cpu)
            first, _ = self._two_numbers(path.address, missing=cpu)
            core = k.select(first.within(most_cpus), first, cpu)
            seen.store(core // 64, value=seen.load(core // 64) | k.index(1) << core % 64)
        cores = k.variable(0)
        with k.loop(self._AFFINITY_WORDS) as word:
            cores.value += k.intrinsic("ctpop", seen.load(word))
        return cores.value

    def _two_numbers(self, path: Value, missing: Index = 0) -> tuple[Value, Value]:
        """The numbers that a file starts with. If it lacks them, they are `missing` and 0."""
        k = self.k
        line = k.local(INT64, self._LINE_BYTES // 8)
        line.store(0, value=0)
        file = self.open_file(path)
        with k.when(~file.equals(0)):
            call_c(k, "fgets", line.address, self._LINE_BYTES, file)
            call_c(k, "fclose", file)
        rest = k.local(INT64, 1)
        first = call_c(k, "strtol", line.address, rest.address, 10)
        return k.select(rest.load(0).equals(line.address), missing, first), call_c(k, "strtol", rest.load(0), 0, 10)


class MacOS(System):
    _SIG_SETMASK = 3

    def new_semaphore(self) -> Value:
        return call_c(self.k, "dispatch_semaphore_create", 0)

    def wait(self, semaphore: Value) -> None:
        call_c(self.k, "dispatch_semaphore_wait", semaphore, _FOR_EVER)

    def post(self, semaphore: Value) -> None:
        call_c(self.k, "dispatch_semaphore_signal", semaphore)

    def free_semaphore(self, semaphore: Value) -> None:
        call_c(self.k, "dispatch_release", semaphore)

    def usable_cores(self) -> Value:
        fastest = self._sysctl("hw.perflevel0.physicalcpu")
        return self.k.select(fastest > 0, fastest, self._sysctl("hw.physicalcpu"))

    def has_dot_product(self) -> Value:
        return self._sysctl(macos.DOT_PRODUCT_SYSCTL) > 0

    def _sysctl(self, name: str) -> Value:
        k = self.k
        value_and_size = k.local(INT64, 2)
        value_and_size.store(0, value=0)
        value_and_size.store(1, value=8)
        call_c(k, "sysctlbyname", c_string(k, name), value_and_size.address, value_and_size.address + 8, 0, 0)
        return value_and_size.load(0)


class Windows(System):
    _UTF_8 = 65001
    _MOST_POSTS = (1 << 31) - 1

    def start_thread(self, function: Value, argument: Value) -> Value:
        return call_c(self.k, "CreateThread", 0, 0, function, argument, 0, 0)

    def join(self, thread: Value) -> None:
        self.wait(thread)
        call_c(self.k, "CloseHandle", thread)

    def yield_core(self) -> None:
        call_c(self.k, "SwitchToThread")

    def open_file(self, path: Value) -> Value:
        """The path is UTF-8, which `fopen` would read in the user's code page."""
        k = self.k
        length = call_c_int(k, "MultiByteToWideChar", self._UTF_8, 0, path, -1, 0, 0)
        wide_path = allocate(k, 2 * length)
        file = k.variable(0)
        with k.when(~wide_path.equals(0) & (length > 0)):
            call_c(k, "MultiByteToWideChar", self._UTF_8, 0, path, -1, wide_path, length)
            file.value = call_c(k, "_wfopen", wide_path, c_string(k, "rb", "utf-16-le"))
        release(k, wide_path)
        return file.value

    def fill_at_random(self, word: Value) -> None:
        for half in (word, word + 4):
            call_c(self.k, "rand_s", half)

    def new_semaphore(self) -> Value:
        return call_c(self.k, "CreateSemaphoreW", 0, 0, self._MOST_POSTS, 0)

    def wait(self, semaphore: Value) -> None:
        call_c(self.k, "WaitForSingleObject", semaphore, _FOR_EVER)

    def post(self, semaphore: Value) -> None:
        call_c(self.k, "ReleaseSemaphore", semaphore, 1, 0)

    def free_semaphore(self, semaphore: Value) -> None:
        call_c(self.k, "CloseHandle", semaphore)

    def usable_cores(self) -> Value:
        """Each core has a record, whose second 32-bit word is its size. The first call only asks for their total."""
        k = self.k
        query = "GetLogicalProcessorInformationEx"
        size = k.local(INT64, 1)
        size.store(0, value=0)
        call_c(k, query, windows.RELATION_CORE, 0, size.address)
        records = allocate(k, size.load(0))
        cores = k.variable(0)
        with k.when(~records.equals(0)), k.when(call_c_int(k, query, windows.RELATION_CORE, records, size.address) > 0):
            position = k.variable(0)
            with k.repeat() as leave_if:
                leave_if(position.value >= size.load(0))
                position.value += k.memory(records + position.value).as_line(INT32).load(1).astype(INT64)
                cores.value += 1
        release(k, records)
        return cores.value

    def has_dot_product(self) -> Value:
        return ~call_c_int(self.k, "IsProcessorFeaturePresent", windows.PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE).equals(0)


def system_of(k: Builder) -> System:
    """The system that a kernel is compiled for."""
    triple = k.target.instructions.triple
    return Windows(k) if "windows" in triple else MacOS(k) if "apple" in triple else Linux(k)
