// An allocator to preload. Each block ends at a page that faults, and freed blocks fault too.
// Electric Fence would do, but it lacks aligned_alloc, which IREE calls.
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

enum { PAGE = 4096, ALIGNMENT = 16 };
typedef struct { size_t size, mapped; char *start; } Header;

void *aligned_alloc(size_t alignment, size_t size) {
  size_t mapped = (sizeof(Header) + alignment + size + PAGE - 1) / PAGE * PAGE;
  char *start = mmap(0, PAGE + mapped + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start += PAGE, mapped, PROT_READ | PROT_WRITE)) return 0;
  Header *block = (Header *)((uintptr_t)(start + mapped - size) & -alignment);
  block[-1] = (Header){size, mapped, start};
  return block;
}

void *malloc(size_t size) { return aligned_alloc(ALIGNMENT, size); }

void *calloc(size_t count, size_t size) { return aligned_alloc(ALIGNMENT, count * size); }

void free(void *block) {
  if (!block) return;
  Header header = ((Header *)block)[-1];
  mprotect(header.start, header.mapped, PROT_NONE);
}

void *realloc(void *old, size_t size) {
  void *block = aligned_alloc(ALIGNMENT, size);
  if (old && block) {
    size_t kept = ((Header *)old)[-1].size;
    memcpy(block, old, kept < size ? kept : size);
    free(old);
  }
  return block;
}
