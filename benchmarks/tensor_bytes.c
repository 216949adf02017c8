// Preloaded into a worker to count what torch's CPU allocator holds. It asks for 64-byte alignment, which little else
// does. Unlike torch's profiler, this sees frees on gloo's threads, and does not count mapped files.
#define _GNU_SOURCE
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <search.h>
#include <stdint.h>

extern void *__libc_memalign(size_t, size_t);
extern void __libc_free(void *);

int64_t tensor_bytes, tensor_peak;
static void *blocks;
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static int in_tree;  // tdelete calls free

static int compare(const void *a, const void *b) { return (a > b) - (a < b); }

int posix_memalign(void **out, size_t alignment, size_t size) {
  if (!(*out = __libc_memalign(alignment, size))) return ENOMEM;
  if (alignment == 64) {
    pthread_mutex_lock(&lock);
    tsearch(*out, &blocks, compare);
    tensor_bytes += malloc_usable_size(*out);
    if (tensor_bytes > tensor_peak) tensor_peak = tensor_bytes;
    pthread_mutex_unlock(&lock);
  }
  return 0;
}

void free(void *block) {
  if (block && (uintptr_t)block % 64 == 0) {
    pthread_mutex_lock(&lock);
    if (!in_tree++ && tdelete(block, &blocks, compare)) tensor_bytes -= malloc_usable_size(block);
    in_tree--;
    pthread_mutex_unlock(&lock);
  }
  __libc_free(block);
}
