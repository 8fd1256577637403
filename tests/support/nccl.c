/* The NCCL calls of a rank that only receives. A group's id names a folder, and broadcast N is the file N in that. */
#include <stdio.h>
#include <stdlib.h>

typedef struct { char internal[128]; } ncclUniqueId;
typedef struct { ncclUniqueId id; int rank, size, broadcasts; } *ncclComm_t;
enum { ncclSum = 0, ncclUint8 = 1, ncclInvalidArgument = 4, ncclFloat32 = 7 };

int ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    *comm = calloc(1, sizeof **comm);
    (*comm)->id = id;
    (*comm)->rank = rank;
    (*comm)->size = size;
    return 0;
}

int ncclAllReduce(const void *in, void *out, size_t count, int type, int operation, ncclComm_t comm, void *stream) {
    char path[256];
    if (count != 1 || type != ncclFloat32 || operation != ncclSum) return ncclInvalidArgument;
    sprintf(path, "%s/rank %d of %d has summed", comm->id.internal, comm->rank, comm->size);
    return fclose(fopen(path, "w"));
}

int ncclBroadcast(const void *in, void *out, size_t count, int type, int root, ncclComm_t comm, void *stream) {
    char path[256];
    sprintf(path, "%s/%d", comm->id.internal, comm->broadcasts++);
    FILE *file = fopen(path, "r");
    if (!file) return ncclInvalidArgument;
    int agrees = type == ncclUint8 && root == 0 && fread(out, 1, count, file) == count && fgetc(file) == EOF;
    fclose(file);
    return agrees ? 0 : ncclInvalidArgument;
}

int ncclCommAbort(ncclComm_t comm) {
    free(comm);
    return 0;
}

const char *ncclGetErrorString(int status) { return "invalid argument"; }
