/* entry.h for Windows, which has no LD_PRELOAD.
 *
 * ggml loads the library that GGML_BACKEND_PATH names as one more backend. This one has no devices. When it is
 * initialised, it changes the import tables of the loaded modules, so that they call the functions that this
 * library exports in place of ggml's. It then sets the event that GGUFKIT_READY names, as proof for `exec`.
 *
 * A module's imports change all together. So llama.cpp cannot get a paged model's header from the bridge, and then
 * gather its rows without it.
 */
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <psapi.h>
#include <stdint.h>
#include <string.h>

#include "../entry.h"
#include "../messages.h"

enum { MAX_MODULES = 2048 };

static size_t list_modules(HMODULE modules[MAX_MODULES]) {
    DWORD bytes = 0;
    EnumProcessModules(GetCurrentProcess(), modules, MAX_MODULES * sizeof *modules, &bytes);
    return bytes / sizeof *modules < MAX_MODULES ? bytes / sizeof *modules : MAX_MODULES;
}

static uintptr_t address_of(HMODULE module, const char *name) {
    return module ? (uintptr_t)GetProcAddress(module, name) : 0;
}

void *symbol_in(void *library, const char *name) { return (void *)address_of(library, name); }

void *library_at(const void *address) {
    HMODULE module;
    return address && GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, address, &module) ? module : NULL;
}

void *library_of(const char *function) {
    HMODULE modules[MAX_MODULES];
    for (size_t i = 0, count = list_modules(modules); i < count; i++)
        if (symbol_in(modules[i], function)) return modules[i];
    return NULL;
}

/* ---- How llama.cpp maps a file: it creates a mapping object, then a view of all of it, and then prefetches. ---- */

static _Thread_local HANDLE latest_file, latest_mapping;

static HANDLE WINAPI create_mapping(HANDLE file, SECURITY_ATTRIBUTES *security, DWORD protection, DWORD size_high,
                                    DWORD size_low, const char *name) {
    latest_file = file;
    return latest_mapping = CreateFileMappingA(file, security, protection, size_high, size_low, name);
}

static void *WINAPI map_view(HANDLE mapping, DWORD access, DWORD offset_high, DWORD offset_low, SIZE_T size) {
    void *start = MapViewOfFile(mapping, access, offset_high, offset_low, size);
    LARGE_INTEGER length;
    if (start && mapping == latest_mapping && access == FILE_MAP_READ && !offset_high && !offset_low &&
        wants_mappings() && GetFileSizeEx(latest_file, &length))
        on_mapping(start, size ? size : (size_t)length.QuadPart, (int)(intptr_t)latest_file);
    return start;
}

static BOOL WINAPI prefetch(HANDLE process, ULONG_PTR count, WIN32_MEMORY_RANGE_ENTRY *ranges, ULONG flags) {
    return blocks_prefetch() || PrefetchVirtualMemory(process, count, ranges, flags);
}

static uintptr_t system_wrapper(const char *name);

/* llama.cpp looks PrefetchVirtualMemory up by name. A "name" below 65,536 is an ordinal. */
static FARPROC WINAPI get_procedure(HMODULE module, const char *name) {
    const uintptr_t wrapper = IS_INTRESOURCE(name) ? 0 : system_wrapper(name);
    return wrapper ? (FARPROC)wrapper : GetProcAddress(module, name);
}

static uintptr_t system_wrapper(const char *name) {
    if (!strcmp(name, "CreateFileMappingA")) return (uintptr_t)create_mapping;
    if (!strcmp(name, "MapViewOfFile")) return (uintptr_t)map_view;
    if (!strcmp(name, "PrefetchVirtualMemory")) return (uintptr_t)prefetch;
    return strcmp(name, "GetProcAddress") ? 0 : (uintptr_t)get_procedure;
}

/* ---- Import tables ---- */

static HMODULE bridge, ggml_base, ggml_devices;

/* A process may hold a second ggml, whose users are left alone. */
static uintptr_t ggml_wrapper(const char *name, uintptr_t imported) {
    const uintptr_t wrapper = address_of(bridge, name);
    const bool is_ours = wrapper && (imported == wrapper || imported == address_of(ggml_base, name) ||
                                     imported == address_of(ggml_devices, name));
    return is_ours ? wrapper : 0;
}

static void overwrite(ULONGLONG *slot, uintptr_t function) {
    DWORD protection;
    if (!VirtualProtect(slot, sizeof *slot, PAGE_READWRITE, &protection)) die("the imports cannot be changed");
    *slot = function;
    VirtualProtect(slot, sizeof *slot, protection, &protection);
}

/* Redirects a module's imports from ggml, and those from the system too if it `maps_models`. Returns the number of
 * the former. */
static int redirect(HMODULE module, bool maps_models) {
    uint8_t *base = (uint8_t *)module;
    const IMAGE_NT_HEADERS *headers = (const void *)(base + ((const IMAGE_DOS_HEADER *)module)->e_lfanew);
    const DWORD imports = headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
    int count = 0;
    if (headers->OptionalHeader.Magic != IMAGE_NT_OPTIONAL_HDR64_MAGIC || !imports) return 0;
    for (const IMAGE_IMPORT_DESCRIPTOR *library = (const void *)(base + imports); library->Name; library++) {
        const ULONGLONG *entry = (const void *)(base + library->OriginalFirstThunk);
        ULONGLONG *slot = (void *)(base + library->FirstThunk);
        for (; library->OriginalFirstThunk && *entry; entry++, slot++) {
            if (IMAGE_SNAP_BY_ORDINAL(*entry)) continue;
            const char *name = (const char *)((const IMAGE_IMPORT_BY_NAME *)(base + *entry))->Name;
            uintptr_t wrapper = ggml_wrapper(name, *slot);
            count += wrapper != 0;
            if (!wrapper && maps_models) wrapper = system_wrapper(name);
            if (wrapper) overwrite(slot, wrapper);
        }
    }
    return count;
}

static void report_ready(void) {
    WCHAR name[MAX_PATH];
    const DWORD length = GetEnvironmentVariableW(L"GGUFKIT_READY", name, MAX_PATH);
    const HANDLE event = length && length < MAX_PATH ? OpenEventW(EVENT_MODIFY_STATE, FALSE, name) : NULL;
    if (event) SetEvent(event), CloseHandle(event);
}

/* ---- The backend ---- */

/* This is ggml's struct ggml_backend_reg, with room for members that may be added. */
typedef struct {
    int api_version;
    const char *(*name)(void *self);
    size_t (*device_count)(void *self);
    void *optional[16];
} backend_registration;

static const char *backend_name(void *self) { return (void)self, "ggufkit"; }
static size_t no_devices(void *self) { return (void)self, 0; }

/* ggml calls this each time that a program loads its backends, and after it has loaded its own. */
WRAPPER backend_registration *ggml_backend_init(void) {
    static backend_registration registration = {.name = backend_name, .device_count = no_devices};
    ggml_base = library_of("gguf_get_arr_data"), ggml_devices = library_of("ggml_backend_reg_count");
    size_t (*count_backends)(void) = (size_t (*)(void))address_of(ggml_devices, "ggml_backend_reg_count");
    const int *(*get_backend)(size_t) = (const int *(*)(size_t))address_of(ggml_devices, "ggml_backend_reg_get");
    if (!ggml_base || !count_backends || !get_backend || !count_backends()) return NULL;
    registration.api_version = *get_backend(0);

    /* The library must outlive the import tables that point into it. */
    const DWORD pinned_by_address = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    if (!GetModuleHandleExW(pinned_by_address, (WCHAR *)&bridge, &bridge)) return NULL;
    const HMODULE llama = library_of("llama_decode");
    if (!llama || !redirect(llama, true)) return &registration;
    HMODULE modules[MAX_MODULES];
    for (size_t i = 0, count = list_modules(modules); i < count; i++)
        if (modules[i] != bridge) redirect(modules[i], false);
    report_ready();
    return &registration;
}

/* This runs however the program leaves, even on Ctrl-C. */
BOOL WINAPI DllMain(HINSTANCE module, DWORD reason, void *unused) {
    (void)module, (void)unused;
    if (reason == DLL_PROCESS_DETACH) on_process_exit();
    return TRUE;
}
