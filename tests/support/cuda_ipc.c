/* The driver's IPC calls over the host's shared memory. NVIDIA's header holds the names and signatures to the real ones. */
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static struct { CUdeviceptr address; size_t size; int file; } buffers[256];
static int count;

static CUresult map(CUdeviceptr *address, int file) {
    size_t size = lseek(file, 0, SEEK_END);
    void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) return CUDA_ERROR_INVALID_VALUE;
    buffers[count].address = *address = (CUdeviceptr)mapped;
    buffers[count].size = size;
    buffers[count++].file = file;
    return CUDA_SUCCESS;
}

static int find(CUdeviceptr address) {
    for (int index = 0; index < count; index++)
        if (buffers[index].address == address) return index;
    abort();
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    int file = memfd_create("inbox", 0);
    if (ftruncate(file, size) || map(address, file)) return CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t word = 0; word < 4096; word++) ((uint64_t *)*address)[word] = 1ull << 32; /* as if sent in call 1 */
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    int index = find(address);
    buffers[index].address = 0;
    return munmap((void *)address, buffers[index].size) || close(buffers[index].file);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    /* After a zero byte, as real handles have many. */
    snprintf(handle->reserved + 24, 40, "/proc/%d/fd/%d", getpid(), buffers[find(address)].file);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned int flags) {
    if (getenv("NO_PEER_ACCESS") || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    return map(address, open(handle.reserved + 24, O_RDWR));
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) { return cuMemFree(address); }
CUresult cuMemsetD8(CUdeviceptr address, unsigned char value, size_t size) { return !memset((void *)address, value, size); }
CUresult cuMemcpyDtoH(void *target, CUdeviceptr address, size_t size) { return !memcpy(target, (void *)address, size); }
CUresult cuCtxSynchronize(void) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED ? "peer access is not supported between these two devices" : NULL;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
