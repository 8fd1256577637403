/* The driver's virtual memory calls over the host's. NVIDIA's header gives the real signatures and structures. */
#include <cuda.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define DEVICE 3
#define GRANULE (16 * (size_t)getpagesize())

size_t mapped_bytes;
static struct { CUdeviceptr address; size_t size; } mappings[64];
static int open_handles;

static int is_device(CUmemLocation location) { return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id == DEVICE; }

static int is_plain(const CUmemAllocationProp *given) {
    CUmemAllocationProp wanted = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, DEVICE}};
    return !memcmp(given, &wanted, sizeof wanted);
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties, CUmemAllocationGranularity_flags kind) {
    *size = GRANULE;
    return !is_plain(properties) || kind != CU_MEM_ALLOC_GRANULARITY_MINIMUM;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long flags) {
    *address = (CUdeviceptr)mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return size % GRANULE || alignment || hint || flags;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties, unsigned long long flags) {
    *handle = size;
    return open_handles++ || size % GRANULE || !is_plain(properties) || flags;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return --open_handles; }

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    int slot = 0;
    while (mappings[slot].size) slot++;
    mappings[slot].address = address;
    mappings[slot].size = size;
    mapped_bytes += size;
    return handle != size || offset || flags;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
    if (count != 1 || !is_device(access->location) || access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE) return 1;
    mprotect((void *)address, size, PROT_READ | PROT_WRITE);
    return !memset((void *)address, 0xAB, size); /* new memory holds anything */
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    for (int slot = 0; slot < 64; slot++) {
        if (mappings[slot].address != address || mappings[slot].size != size) continue;
        mappings[slot].size = 0;
        mapped_bytes -= size;
        return mprotect((void *)address, size, PROT_NONE);
    }
    return CUDA_ERROR_INVALID_VALUE; /* only a whole mapping can be unmapped */
}

CUresult cuMemsetD8(CUdeviceptr address, unsigned char value, size_t size) { return !memset((void *)address, value, size); }
CUresult cuCtxSynchronize(void) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = "invalid argument";
    return CUDA_SUCCESS;
}
