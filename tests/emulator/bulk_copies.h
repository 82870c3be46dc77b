// Hopper's mbarriers, tensor maps and bulk copies. Included by machine.h.
// As with cp.async, a load spoils its target at once, and every copy happens as late as it may.

enum { RANK_SHIFT = 24 };  // An address in a cluster's shared memory has the workgroup's rank on top.
enum { DRAFT, PUBLISHED, ACQUIRED };

static inline char *in_cluster(Thread *t, u64 at, u64 bytes) {
  char *own = in_shared(t, at % (1 << RANK_SHIFT), bytes);
  int rank = at >> RANK_SHIFT;
  if (!own || rank >= t->cluster->size || !t->cluster->running[rank]) return 0;
  return t->cluster->shared[rank] + (own - t->shared);
}

// Memory starts as 0xff, so `is_spoiled` shows a barrier that was never initialised.
typedef struct { int bytes; uint8_t expected, pending, phase, is_spoiled; } Mbarrier;

static inline void settle(Mbarrier *barrier) {
  if (!barrier->pending && !barrier->bytes) barrier->pending = barrier->expected, barrier->phase ^= 1;
}
static inline int start_barrier(char *at, int arrivals) {
  if (at) *(Mbarrier *)at = (Mbarrier){0, arrivals, arrivals};
  return at != 0;
}
static inline int arrive(Thread *t, char *at, int bytes) {
  Mbarrier *barrier = (Mbarrier *)at;
  if (!barrier || barrier->is_spoiled || !barrier->pending) return 0;
  barrier->bytes += bytes, barrier->pending--, t->cluster->events++;
  settle(barrier);
  return 1;
}

static inline u64 box_bytes(TensorMap *map) { return map->box_dim[0] * map->box_dim[1] << map->elemtype; }

static inline int is_valid(TensorMap *map) {
  int row_bytes = map->box_dim[0] << map->elemtype;
  for (int axis = 0; axis < 3; axis++)
    if (map->element_stride[axis] != 1 || map->box_dim[axis] - 1 >= 256 || !map->global_dim[axis]) return 0;
  return map->state == ACQUIRED && map->rank == 2 && map->elemtype <= 2 && map->box_dim[2] == 1 &&
         map->swizzle_mode && row_bytes == 16 << map->swizzle_mode &&
         (map->global_address | map->global_stride[0] | map->global_stride[1]) % 16 == 0;
}
static inline int move_box(Thread *t, BulkCopy *copy, int is_load) {
  TensorMap *map = copy->map;
  u64 size = 1 << map->elemtype;
  for (u64 at = 0; at < box_bytes(map); at += size) {
    u64 column = copy->corner[0] + at / size % map->box_dim[0], row = copy->corner[1] + at / size / map->box_dim[0];
    u64 global = map->global_address + copy->corner[2] * map->global_stride[1] + row * map->global_stride[0] + column * size;
    char *shared = copy->shared + (at ^ (at >> 7) % (1 << map->swizzle_mode) << 4);
    if (column >= map->global_dim[0] || row >= map->global_dim[1] || copy->corner[2] >= map->global_dim[2]) {
      if (is_load) memset(shared, 0, size);
    } else if (!in_global(t, global, size)) return 0;
    else if (is_load) memcpy(shared, (char *)global, size);
    else memcpy((char *)global, shared, size);
  }
  return 1;
}
// The swizzle goes by the address, so a box must start where its pattern does.
static inline int can_copy(Thread *t, u64 shared, TensorMap *map, u64 column) {
  return in_global(t, (u64)map, 128) && is_valid(map) && (column << map->elemtype) % 16 == 0 &&
         in_shared(t, shared, 128 << map->swizzle_mode) && shared + box_bytes(map) <= t->shared_bytes;
}

static inline int start_load(Thread *t, u64 to, u64 barrier, int receivers, u64 map, u64 x, u64 y, u64 z) {
  Cluster *cluster = t->cluster;
  if (!can_copy(t, to, (TensorMap *)map, x)) return 0;
  for (u64 rank = 0; rank < 8; rank++) {
    if (!(receivers >> rank & 1)) continue;
    BulkCopy load = {(TensorMap *)map, {x, y, z}, in_cluster(t, rank << RANK_SHIFT | to, 128),
                     in_cluster(t, rank << RANK_SHIFT | barrier, 8)};
    if (!load.shared || !load.barrier || cluster->load_count == MOST_LOADS) return 0;
    memset(load.shared, 0xff, box_bytes(load.map));
    cluster->loads[cluster->load_count++] = load;
  }
  cluster->events++;
  return 1;
}
// Returns whether the phase is complete, or -1 for a fault.
static inline int try_wait(Thread *t, char *at, int parity) {
  Mbarrier *barrier = (Mbarrier *)at;
  Cluster *cluster = t->cluster;
  if (!barrier || barrier->is_spoiled) return -1;
  for (int i = cluster->load_count; i-- && barrier->phase == parity;) {
    BulkCopy *load = &cluster->loads[i];
    if (load->barrier != at) continue;
    if (!move_box(t, load, 1)) return -1;
    barrier->bytes -= box_bytes(load->map), cluster->events++;
    settle(barrier);
    *load = cluster->loads[--cluster->load_count];
  }
  return barrier->phase != parity;
}

static inline int start_store(Thread *t, u64 from, u64 map, u64 x, u64 y, u64 z) {
  t->stores[t->stores_started++ % 32] = (BulkCopy){(TensorMap *)map, {x, y, z}, t->shared + from, .group = t->store_groups};
  return can_copy(t, from, (TensorMap *)map, x) && t->stores_started - t->stores_done <= 32;
}
static inline int finish_stores(Thread *t, int groups_left) {
  for (; t->stores_done < t->stores_started; t->stores_done++) {
    BulkCopy *store = &t->stores[t->stores_done % 32];
    if (store->group >= t->store_groups - groups_left) break;
    if (!move_box(t, store, 0)) return 0;
  }
  return 1;
}

static inline int publish_map(Thread *t, u64 to, u64 from) {
  TensorMap *map = (TensorMap *)in_global(t, to, 128), *draft = (TensorMap *)in_shared(t, from, 128);
  if (!map || !draft || draft->state != DRAFT) return 0;
  *map = *draft;
  map->state = PUBLISHED;
  return 1;
}
static inline int acquire_map(Thread *t, u64 at) {
  TensorMap *map = (TensorMap *)in_global(t, at, 128);
  if (!map || (map->state != PUBLISHED && map->state != ACQUIRED)) return 0;
  map->state = ACQUIRED;
  return 1;
}
