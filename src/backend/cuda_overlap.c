/* Programmatic dependent launch lets a kernel start before the previous one ends. That saves about a
 * microsecond if the previous kernel signals early, and costs up to half a microsecond if it does not. A
 * stream does not say what it ran last, but a graph under capture does. There, a kernel is taken to signal
 * early if kmint launched it, or if it is a dependent launch itself. A wrong guess changes only the speed. */
#include "backend/cuda_overlap.h"

#include "backend/cuda_api.h"
#include "base/util.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <xxhash.h>

/* Before CUDA 12.3 a graph has no edge for a dependent launch, so capturing one may fail. */
enum { FIRST_WITH_DEPENDENT_GRAPHS = 12030 };

/* NULL before that version. */
static struct {
    int (*capture)(void *stream, int *status, uint64_t *id, void **graph, void *const **nodes,
                   const km_cu_edge **edges, size_t *count);
    int (*dependencies)(void *node, void **nodes, km_cu_edge *edges, size_t *count);
} cu;

void km_cuda_overlap_bind(void *library, int version) {
    if (version < FIRST_WITH_DEPENDENT_GRAPHS)
        return;
    *(void **)&cu.capture = dlsym(library, "cuStreamGetCaptureInfo_v3");
    *(void **)&cu.dependencies = dlsym(library, "cuGraphNodeGetDependencies_v2");
}

/* The nodes that a stream's next kernel will follow. */
typedef struct capture {
    bool active;
    uint64_t id;
    void *const *nodes;
    size_t count;
} capture;

static capture capture_of(void *stream) {
    capture found = {0};
    const km_cu_edge *edges = NULL;
    int status = 0;
    found.active = cu.capture(stream, &status, &found.id, NULL, &found.nodes, &edges, &found.count) == 0 &&
                   status == KM_CU_CAPTURING;
    return found.active ? found : (capture){0};
}

/* The digests of kmint's latest nodes, read without a lock. Each has its capture's ID in it, since a later
 * graph may reuse the node's address. */
static _Atomic uint64_t own_nodes[256];

static uint64_t digest_of(const capture *of, size_t index) {
    const uint64_t key[] = {of->id, (uintptr_t)of->nodes[index]};
    return XXH3_64bits(key, sizeof key);
}

static bool is_dependent_launch(void *node) {
    void *nodes[4];
    km_cu_edge edges[KM_COUNT(nodes)];
    size_t count = KM_COUNT(nodes);
    if (cu.dependencies(node, nodes, edges, &count) != 0)
        return false;
    for (size_t i = 0; i < count && i < KM_COUNT(nodes); i++)
        if (edges[i].type == KM_CU_PROGRAMMATIC_EDGE)
            return true;
    return false;
}

km_overlap km_cuda_overlap(void *stream) {
    if (!cu.capture)
        return (km_overlap){0};
    const capture before = capture_of(stream);
    km_overlap overlap = {.dependent = !before.active, .capturing = before.active};
    for (size_t i = 0; i < before.count && !overlap.dependent; i++) {
        const uint64_t digest = digest_of(&before, i);
        overlap.dependent =
            own_nodes[digest % KM_COUNT(own_nodes)] == digest || is_dependent_launch(before.nodes[i]);
    }
    return overlap;
}

void km_cuda_note_own_node(void *stream) {
    const capture after = capture_of(stream);
    if (after.count == 1) {
        const uint64_t digest = digest_of(&after, 0);
        own_nodes[digest % KM_COUNT(own_nodes)] = digest;
    }
}
