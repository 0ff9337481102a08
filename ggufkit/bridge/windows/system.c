/* system.h for 64-bit Windows. Every file is opened for overlapped I/O, so that its reads do not take turns. */
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <errno.h>
#include <sddl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../system.h"

enum { MAX_READ = 1 << 30, PAGE = 4096, SECOND_NS = 1000 * 1000 * 1000 };
static const DWORD SHARED = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

/* Only the lower 32 bits of a handle are significant, and INVALID_HANDLE_VALUE is -1. */
static HANDLE handle_of(int fd) { return (HANDLE)(intptr_t)fd; }

static int last_errno(void) {
    switch (GetLastError()) {
    case ERROR_FILE_NOT_FOUND: case ERROR_PATH_NOT_FOUND: return ENOENT;
    case ERROR_ACCESS_DENIED: case ERROR_SHARING_VIOLATION: return EACCES;
    case ERROR_FILE_EXISTS: return EEXIST;
    case ERROR_DISK_FULL: return ENOSPC;
    case ERROR_NOT_ENOUGH_MEMORY: case ERROR_NO_SYSTEM_RESOURCES: return ENOMEM;
    case ERROR_INVALID_PARAMETER: return EINVAL;
    default: return EIO;
    }
}

/* ---- Paths ---- */

typedef WCHAR wide_path[SYS_PATH_SIZE];

/* These two give an empty string for a path that is too long. */
static WCHAR *widen(const char *path, wide_path wide) {
    if (!MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, SYS_PATH_SIZE)) *wide = 0;
    return wide;
}

static char *narrow(const WCHAR *wide, char path[SYS_PATH_SIZE]) {
    if (!WideCharToMultiByte(CP_UTF8, 0, wide, -1, path, SYS_PATH_SIZE, NULL, NULL)) *path = 0;
    return path;
}

static bool is_path_length(DWORD length) { return length && length < SYS_PATH_SIZE; }

char *sys_absolute_path(const char *path) {
    wide_path wide, whole;
    char text[SYS_PATH_SIZE];
    const DWORD length = GetFullPathNameW(widen(path, wide), SYS_PATH_SIZE, whole, NULL);
    return _strdup(is_path_length(length) ? narrow(whole, text) : path);
}

const char *sys_file_name(const char *path) {
    for (const char *mark; (mark = strpbrk(path, "/\\:"));) path = mark + 1;
    return path;
}

char *sys_path_in(const char *variable) {
    wide_path name, value;
    char text[SYS_PATH_SIZE];
    const DWORD length = GetEnvironmentVariableW(widen(variable, name), value, SYS_PATH_SIZE);
    return is_path_length(length) ? _strdup(narrow(value, text)) : NULL;
}

void sys_name_file(int fd, char name[SYS_PATH_SIZE], char reopen_path[SYS_PATH_SIZE]) {
    wide_path wide;
    if (!is_path_length(GetFinalPathNameByHandleW(handle_of(fd), wide, SYS_PATH_SIZE, 0))) *wide = 0;
    narrow(wide, reopen_path);
    const bool on_a_drive = strlen(reopen_path) > 5 && reopen_path[5] == ':'; /* as in \\?\C:\m.gguf */
    strcpy(name, on_a_drive ? reopen_path + 4 : *reopen_path ? reopen_path : "a file of the model");
}

static bool exists_beside(const char *file, const char *name, char path[SYS_PATH_SIZE]) {
    wide_path wide;
    snprintf(path, SYS_PATH_SIZE, "%.*s%s", (int)(sys_file_name(file) - file), file, name);
    return GetFileAttributesW(widen(path, wide)) != INVALID_FILE_ATTRIBUTES;
}

bool sys_find_beside(const char *file, const char *name, char found[SYS_PATH_SIZE]) {
    if (exists_beside(file, name, found)) return true;
    char shown[SYS_PATH_SIZE], target[SYS_PATH_SIZE];
    const int fd = sys_open(file, NULL);
    sys_name_file(fd, shown, target);
    sys_close(fd);
    return *target && exists_beside(target, name, found);
}

/* ---- Files ---- */

static int open_file(const char *path, DWORD access, SECURITY_ATTRIBUTES *security, DWORD creation, DWORD flags) {
    wide_path wide;
    const HANDLE file = CreateFileW(widen(path, wide), access, SHARED, security, creation, flags, NULL);
    if (file == INVALID_HANDLE_VALUE) errno = last_errno();
    return (int)(intptr_t)file;
}

static int close_after_failure(int fd, int error) {
    sys_close(fd);
    errno = error;
    return -1;
}

int sys_open(const char *path, uint64_t *size) {
    LARGE_INTEGER length;
    const int fd = open_file(path, GENERIC_READ, NULL, OPEN_EXISTING, FILE_FLAG_OVERLAPPED | FILE_FLAG_RANDOM_ACCESS);
    if (fd < 0 || !size) return fd;
    if (!GetFileSizeEx(handle_of(fd), &length)) return close_after_failure(fd, last_errno());
    *size = (uint64_t)length.QuadPart;
    return fd;
}

/* A drive with sectors of over 4 KiB opens the file, and refuses only the read. */
int sys_open_direct(const char *path) {
    _Alignas(SYS_ALIGNMENT) uint8_t block[SYS_ALIGNMENT];
    const int fd = open_file(path, GENERIC_READ, NULL, OPEN_EXISTING, FILE_FLAG_OVERLAPPED | FILE_FLAG_NO_BUFFERING);
    if (fd < 0) return fd;
    const int error = sys_read_direct(&(sys_request){.fd = fd, .into = block, .size = sizeof block, .least = 1});
    return error > 0 ? close_after_failure(fd, error) : fd;
}

int sys_create_private(const char *path) {
    /* It inherits no rights, and gives all to the system, the administrators and its owner. */
    static const WCHAR RIGHTS[] = L"D:P(A;;FA;;;SY)(A;;FA;;;BA)(A;;FA;;;OW)";
    SECURITY_ATTRIBUTES security = {.nLength = sizeof security};
    void **rights = &security.lpSecurityDescriptor;
    if (!ConvertStringSecurityDescriptorToSecurityDescriptorW(RIGHTS, SDDL_REVISION_1, rights, NULL))
        return close_after_failure(-1, last_errno());
    const int fd = open_file(path, GENERIC_WRITE, &security, CREATE_NEW, 0);
    LocalFree(*rights);
    return fd;
}

void sys_close(int fd) {
    if (fd >= 0) CloseHandle(handle_of(fd));
}

static OVERLAPPED at_offset(uint64_t offset) {
    return (OVERLAPPED){.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
}

static bool begin_read(int fd, void *into, size_t size, OVERLAPPED *state) {
    return ReadFile(handle_of(fd), into, size < MAX_READ ? (DWORD)size : MAX_READ, NULL, state) ||
           GetLastError() == ERROR_IO_PENDING;
}

/* Reads at least `r->least` bytes. A direct read that stops at an unaligned length has hit the end of the file. */
static int read_at_least(const sys_request *r, size_t alignment) {
    const HANDLE event = CreateEventW(NULL, TRUE, FALSE, NULL);
    int error = event ? 0 : last_errno();
    for (size_t got = 0; !error && got < r->least;) {
        DWORD done = 0;
        OVERLAPPED state = at_offset(r->offset + got);
        state.hEvent = (HANDLE)((uintptr_t)event | 1); /* The lowest bit keeps the read off a completion port. */
        if (got % alignment) error = SYS_TRUNCATED;
        else if (!begin_read(r->fd, r->into + got, r->size - got, &state) ||
                 !GetOverlappedResult(handle_of(r->fd), &state, &done, TRUE))
            error = GetLastError() == ERROR_HANDLE_EOF ? SYS_TRUNCATED : last_errno();
        else if (!done) error = SYS_TRUNCATED;
        got += done;
    }
    if (event) CloseHandle(event);
    return error;
}

int sys_read(int fd, void *into, size_t size, uint64_t offset) {
    return read_at_least(&(sys_request){.fd = fd, .into = into, .offset = offset, .size = size, .least = size}, 1);
}

/* Windows cannot say whether a read would block. */
bool sys_read_cached(int fd, void *into, size_t size, uint64_t offset) {
    return (void)fd, (void)into, (void)size, (void)offset, false;
}

bool sys_append(int fd, const void *data, size_t size) {
    DWORD done;
    for (const char *rest = data; size; rest += done, size -= done) {
        if (WriteFile(handle_of(fd), rest, size < MAX_READ ? (DWORD)size : MAX_READ, &done, NULL)) continue;
        errno = last_errno();
        return false;
    }
    return true;
}

void sys_write_stderr(const char *text) {
    const HANDLE out = GetStdHandle(STD_ERROR_HANDLE);
    wide_path wide;
    DWORD done;
    if (!*widen(text, wide) || !WriteConsoleW(out, wide, (DWORD)wcslen(wide), &done, NULL))
        sys_append((int)(intptr_t)out, text, strlen(text));
}

/* Windows fixes a file's read-ahead when it is opened, and sys_open turns it off. */
void sys_set_readahead(int fd, bool sequential) { (void)fd, (void)sequential; }

static void CALLBACK read_and_discard(PTP_CALLBACK_INSTANCE instance, void *request) {
    sys_request *r = request;
    CallbackMayRunLong(instance);
    read_at_least(r, 1);
    sys_close(r->fd);
    free(r);
}

/* Windows has no advice for a file, so its thread pool reads the range into the page cache. The read has a handle of
 * its own, since the caller may close the file meanwhile. */
void sys_prefetch_file(int fd, uint64_t offset, uint64_t size) {
    HANDLE copy;
    const HANDLE self = GetCurrentProcess();
    if (!DuplicateHandle(self, handle_of(fd), self, &copy, 0, FALSE, DUPLICATE_SAME_ACCESS)) return;
    sys_request *r = malloc(sizeof *r + size);
    if (r) *r = (sys_request){(int)(intptr_t)copy, (uint8_t *)(r + 1), offset, size, size, false, {0}};
    if (r && TrySubmitThreadpoolCallback(read_and_discard, r, NULL)) return;
    CloseHandle(copy);
    free(r);
}

/* ---- Direct reads, through a completion port ---- */

_Static_assert(sizeof(OVERLAPPED) <= sizeof((sys_request *)0)->state, "a request must hold an OVERLAPPED");

typedef struct {
    HANDLE port;
    SRWLOCK lock;
    int *files; /* those that are attached to the port, which a file can be only once */
    size_t n_files;
} completion_queue;

int sys_read_direct(const sys_request *request) { return read_at_least(request, SYS_ALIGNMENT); }

bool sys_open_queue(sys_queue *queue) {
    completion_queue *q = calloc(1, sizeof *q);
    /* The limit on running threads is lifted, since one that has polled goes on to compute. */
    *queue = (sys_queue)q;
    if (q && (q->port = CreateIoCompletionPort(INVALID_HANDLE_VALUE, NULL, 0, MAXLONG))) return true;
    errno = last_errno();
    free(q);
    return false;
}

/* The thread that waits in sys_collect_reads frees the queue, when it gets this packet of no read. */
void sys_close_queue(sys_queue queue) { PostQueuedCompletionStatus(((completion_queue *)queue)->port, 0, 0, NULL); }

static bool attach(completion_queue *q, int fd) {
    AcquireSRWLockExclusive(&q->lock);
    size_t i = 0;
    while (i < q->n_files && q->files[i] != fd) i++;
    int *more = i == q->n_files ? realloc(q->files, (i + 1) * sizeof *more) : NULL;
    if (more) q->files = more;
    if (more && CreateIoCompletionPort(handle_of(fd), q->port, 0, 0)) q->files[q->n_files++] = fd;
    const bool attached = i < q->n_files;
    ReleaseSRWLockExclusive(&q->lock);
    return attached;
}

/* A read that succeeds at once is reported through the port too, and one that fails at once is not. */
size_t sys_submit_reads(sys_queue queue, sys_request *const *requests, size_t count) {
    for (size_t i = 0; i < count; i++) {
        sys_request *r = requests[i];
        memcpy(r->state, (OVERLAPPED[]){at_offset(r->offset)}, sizeof(OVERLAPPED));
        r->complete = false;
        if (!attach((completion_queue *)queue, r->fd) || !begin_read(r->fd, r->into, r->size, (OVERLAPPED *)r->state))
            return i;
    }
    return count;
}

int sys_collect_reads(sys_queue queue, bool wait, sys_request *ended[SYS_QUEUE_DEPTH]) {
    completion_queue *q = (completion_queue *)queue;
    OVERLAPPED_ENTRY packets[SYS_QUEUE_DEPTH];
    ULONG count;
    if (!GetQueuedCompletionStatusEx(q->port, packets, SYS_QUEUE_DEPTH, &count, wait ? INFINITE : 0, FALSE)) return 0;
    for (ULONG i = 0; i < count; i++) {
        const OVERLAPPED *state = packets[i].lpOverlapped;
        if (!state) {
            CloseHandle(q->port);
            free(q->files), free(q);
            return -1;
        }
        sys_request *r = ended[i] = CONTAINING_RECORD(state, sys_request, state);
        const bool succeeded = state->Internal == 0; /* This member is the read's status. */
        r->complete = succeeded && packets[i].dwNumberOfBytesTransferred >= r->least;
    }
    return (int)count;
}

/* ---- Memory ---- */

/* Windows does not overcommit, so what may still be committed is a limit too. */
uint64_t sys_available_memory(const char *root) {
    (void)root;
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    if (!GlobalMemoryStatusEx(&status)) return UINT64_MAX;
    return status.ullAvailPhys < status.ullAvailPageFile ? status.ullAvailPhys : status.ullAvailPageFile;
}

/* Windows does not count such pages as available. */
uint64_t sys_mapped_by_others(const char *root) { return (void)root, 0; }

void *sys_reserve(size_t size) { return VirtualAlloc(NULL, size, MEM_RESERVE, PAGE_READWRITE); }
bool sys_commit(void *start, size_t size) { return VirtualAlloc(start, size, MEM_COMMIT, PAGE_READWRITE) != NULL; }
void sys_release(void *start, size_t size) { (void)size, VirtualFree(start, 0, MEM_RELEASE); }
void sys_keep_from_children(void *start, size_t size) { (void)start, (void)size; }

void sys_discard_after(void *start, size_t size, size_t kept) {
    const size_t first = (kept + PAGE - 1) / PAGE * PAGE;
    if (first < size) VirtualFree((uint8_t *)start + first, size - first, MEM_DECOMMIT);
}

/* A process may lock only as much as its minimum working set, less a little, so that changes with each lock. */
static bool change_working_set(intptr_t bytes) {
    SIZE_T least, most;
    return GetProcessWorkingSetSize(GetCurrentProcess(), &least, &most) &&
           SetProcessWorkingSetSize(GetCurrentProcess(), least + (SIZE_T)bytes, most + (SIZE_T)bytes);
}

static intptr_t with_partial_pages(size_t size) { return (intptr_t)(size + 2 * PAGE); }

bool sys_lock(const void *start, size_t size) {
    if (!change_working_set(with_partial_pages(size))) return false;
    if (VirtualLock((void *)(uintptr_t)start, size)) return true;
    change_working_set(-with_partial_pages(size));
    return false;
}

void sys_unlock(const void *start, size_t size) {
    if (VirtualUnlock((void *)(uintptr_t)start, size)) change_working_set(-with_partial_pages(size));
}

/* ---- Mapped files ---- */

void sys_prefetch(const void *start, size_t size) {
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &(WIN32_MEMORY_RANGE_ENTRY){(void *)(uintptr_t)start, size}, 0);
}

void sys_populate(const void *start, size_t size) {
    for (uintptr_t at = (uintptr_t)start / PAGE * PAGE; at < (uintptr_t)start + size; at += PAGE)
        (void)*(const volatile uint8_t *)at;
}

void sys_disable_readahead(const void *start, size_t size) { (void)start, (void)size; }

static void (*fault_handler)(const void *address);

static LONG CALLBACK on_exception(EXCEPTION_POINTERS *exception) {
    const EXCEPTION_RECORD *record = exception->ExceptionRecord;
    if (record->ExceptionCode == EXCEPTION_IN_PAGE_ERROR) fault_handler((const void *)record->ExceptionInformation[1]);
    return EXCEPTION_CONTINUE_SEARCH;
}

void sys_on_mapping_fault(void (*handler)(const void *address)) {
    fault_handler = handler;
    AddVectoredExceptionHandler(0, on_exception);
}

/* ---- Time, threads and processes ---- */

uint64_t sys_clock_ns(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    const uint64_t ticks = (uint64_t)now.QuadPart, per_second = (uint64_t)rate.QuadPart;
    return ticks / per_second * SECOND_NS + ticks % per_second * SECOND_NS / per_second;
}

bool sys_counts_storage(void) { return false; }
uint64_t sys_bytes_from_storage(void) { return 0; }
int sys_process_id(void) { return (int)GetCurrentProcessId(); }
void sys_yield(void) { SwitchToThread(); }

void sys_exit(int status) {
    for (;;) TerminateProcess(GetCurrentProcess(), (UINT)status);
}

int sys_start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    return pthread_create(thread, NULL, run, argument);
}

void sys_init_timed_condition(pthread_cond_t *condition) { pthread_cond_init(condition, NULL); }

bool sys_wait_at_most(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t ns) {
    const struct timespec duration = {(time_t)(ns / SECOND_NS), (long)(ns % SECOND_NS)};
    return !pthread_cond_timedwait_relative_np(condition, lock, &duration);
}

void sys_hold_across_forks(pthread_mutex_t *lock) { (void)lock; }
