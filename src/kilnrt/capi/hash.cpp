// For python/kilnrt/dynamo_backend.py, which watches weights. It is no part of the public C interface.

#define XXH_INLINE_ALL
#include <xxhash.h>

extern "C" [[gnu::visibility("default")]] uint64_t kilnrt_hash(const void* data, size_t size) {
  return XXH3_64bits(data, size);
}
