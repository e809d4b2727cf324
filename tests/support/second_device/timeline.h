// The second device's memory, streams and copies, and the faults that it finds in their use.
//
// Operators run at once, but each stream keeps a vector clock of the work that it has waited for.
// Two uses of the same bytes, one of them a write, are a fault unless the clocks order them. The
// host's own reads and writes cannot be seen, so copies to and from it happen as late as they may.

#include <c10/core/Storage.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <set>

namespace second {

constexpr int kStreams = 64;
constexpr char kPoison = -1;  // NaN in every floating-point type.
// Added to each device address, so that host code which reads one crashes, as it does with a GPU's.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 50;
constexpr int64_t kQuarantineBytes = 1 << 24;

using Clock = std::array<int64_t, kStreams>;

// Mirrored by `Counts` in __init__.py.
struct Counts {
  int64_t live, peak, limit, pinned;
  int64_t uploads, uploaded, downloads, downloaded, blocking_copies, waits;
};

struct Range {
  char *begin, *end;
  size_t size() const { return end - begin; }
  bool meets(Range other) const { return begin < other.end && other.begin < end; }
  bool covers(Range other) const { return begin <= other.begin && other.end <= end; }
};

// One piece of work on a stream.
struct Work {
  int stream;
  int64_t tick;
  const char* name;
  bool precedes(const Clock& clock) const { return tick <= clock[stream]; }
};

struct Access {
  Work work;
  Range range;
  bool writes;
};

struct Block {
  size_t size;
  int stream;
  std::set<int> recorded_streams;
  std::vector<Access> accesses;
};

// A non-blocking copy that the host has not waited for.
struct Copy {
  Work work;
  bool is_download;
  Range host, device;
  std::string bytes;  // The source, as it was when the copy was asked for.
  bool has_arrived;
  c10::Storage host_storage;
};

// Its lock is held by the callers, through `Locked`.
struct Timeline {
  Counts counts{.limit = INT64_MAX};
  std::array<Clock, kStreams> clocks{};
  Clock host{};
  std::map<char*, Block> blocks;
  std::map<char*, size_t> pinned;
  std::list<Copy> copies, finished;
  // For each stream, work of other streams on blocks that have gone back to its pool.
  std::array<std::vector<Work>, kStreams> users_of_freed;
  std::deque<Range> quarantine;
  int64_t quarantined = 0;

  static void join(Clock& clock, const Clock& other) {
    for (int n = 0; n < kStreams; ++n) clock[n] = std::max(clock[n], other[n]);
  }

  Work begin(int stream, const char* name) {
    join(clocks[stream], host);
    return {stream, ++clocks[stream][stream], name};
  }

  void check_order(const Work& earlier, const Work& later) {
    TORCH_CHECK(earlier.precedes(clocks[later.stream]), "second device: ", later.name,
                " on stream ", later.stream, " did not wait for ", earlier.name, " on stream ",
                earlier.stream, ", which uses the same memory");
  }

  char* allocate(size_t size, int stream) {
    join(clocks[stream], host);
    for (const Work& user : std::exchange(users_of_freed[stream], {}))
      TORCH_CHECK(user.precedes(clocks[stream]), "second device: stream ", stream,
                  " may reuse freed memory that ", user.name, " on stream ", user.stream,
                  " still uses; call record_stream, or wait, before the tensor is freed");
    TORCH_CHECK_WITH(OutOfMemoryError, int64_t(size) <= counts.limit - counts.live,
                     "second device out of memory. Tried to allocate ", size, " bytes, with ",
                     counts.live, " of ", counts.limit, " in use");
    auto* data = static_cast<char*>(std::aligned_alloc(512, (size + 511) / 512 * 512));
    std::memset(data, kPoison, size);
    // A caching allocator hands out memory that the stream's earlier work may still be using.
    Work earlier{stream, clocks[stream][stream], "the work before the allocation"};
    blocks[data] = {size, stream, {}, {{earlier, {data, data + size}, true}}};
    counts.peak = std::max(counts.peak, counts.live += size);
    return data;
  }

  void free(char* data) {
    Block block = std::move(blocks.extract(data).mapped());
    Range range{data, data + block.size};
    for (const Access& it : block.accesses)
      if (!it.work.precedes(clocks[block.stream]) && !block.recorded_streams.count(it.work.stream))
        users_of_freed[block.stream].push_back(it.work);
    deliver_uploads(range);
    std::memset(data, kPoison, block.size);
    counts.live -= block.size;
    quarantine.push_back(range);
    for (quarantined += block.size; quarantined > kQuarantineBytes; quarantine.pop_front()) {
      quarantined -= quarantine.front().size();
      std::free(quarantine.front().begin);
    }
  }

  Block* block_of(Range range) {
    auto it = blocks.upper_bound(range.begin);
    if (it == blocks.begin()) return nullptr;
    --it;
    return range.end <= it->first + it->second.size ? &it->second : nullptr;
  }

  bool is_pinned(const void* data) {
    auto it = pinned.upper_bound((char*)data);
    return it != pinned.begin() && (--it, data < it->first + it->second);
  }

  void touch(const Work& work, Range range, bool writes) {
    if (!range.size()) return;
    Block* block = block_of(range);
    TORCH_CHECK(block, "second device: ", work.name, " uses memory that has been freed");
    for (const Access& it : block->accesses)
      if ((writes || it.writes) && it.range.meets(range)) check_order(it.work, work);
    std::erase_if(block->accesses, [&](const Access& it) {
      bool is_implied = writes || (!it.writes && it.work.stream == work.stream);
      return it.work.precedes(host) || (is_implied && range.covers(it.range));
    });
    block->accesses.push_back({work, range, writes});
    deliver_uploads(range);
  }

  static void deliver(Copy& upload) {
    if (!std::exchange(upload.has_arrived, true))
      std::memcpy(upload.device.begin, upload.host.begin, upload.host.size());
  }

  void deliver_uploads(Range device) {
    for (Copy& it : copies)
      if (!it.is_download && it.device.meets(device)) deliver(it);
  }

  static bool source_is_intact(const Copy& upload) {
    return !std::memcmp(upload.host.begin, upload.bytes.data(), upload.bytes.size());
  }

  static void check_source(bool is_intact) {
    TORCH_CHECK(is_intact, "second device: the host wrote to the source of a non-blocking copy "
                           "before it had waited for that copy");
  }

  // Orders a copy after those in flight that use the same host memory.
  void touch_host(const Work& work, Range range, bool writes) {
    for (Copy& it : copies) {
      if (!it.host.meets(range) || !(writes || it.is_download)) continue;
      check_order(it.work, work);
      if (it.is_download) continue;
      deliver(it);
      check_source(source_is_intact(it));
      it.bytes.clear();
    }
  }

  void upload(const Work& work, Range from, Range to, const c10::Storage& storage) {
    touch(work, to, true);
    touch_host(work, from, false);
    Copy copy{work, false, from, to, {from.begin, from.end}, false, storage};
    bool reads_now = !is_pinned(from.begin);  // A driver stages pageable memory before it returns.
    for (const Copy& it : copies) {
      if (!it.is_download || !it.host.meets(from)) continue;
      char *begin = std::max(from.begin, it.host.begin), *end = std::min(from.end, it.host.end);
      std::memcpy(&copy.bytes[begin - from.begin], &it.bytes[begin - it.host.begin], end - begin);
      reads_now = true;
    }
    if (reads_now) {
      std::memcpy(to.begin, copy.bytes.data(), to.size());
    } else {
      std::memset(to.begin, kPoison, to.size());
      copies.push_back(std::move(copy));
    }
  }

  void download(const Work& work, Range from, Range to, const c10::Storage& storage) {
    touch(work, from, false);
    touch_host(work, to, true);
    copies.push_back({work, true, to, from, {from.begin, from.end}, false, storage});
    std::memset(to.begin, kPoison, to.size());
  }

  // The host waits for all the work that `clock` has seen.
  void wait(Clock clock) {
    ++counts.waits;
    join(host, clock);
    bool is_intact = true;
    for (auto next = copies.begin(); next != copies.end();) {
      auto it = next++;
      if (!it->work.precedes(host)) {
        if (it->is_download) std::memset(it->host.begin, kPoison, it->host.size());
        continue;
      }
      if (it->is_download) {
        std::memcpy(it->host.begin, it->bytes.data(), it->bytes.size());
      } else {
        deliver(*it);
        is_intact &= source_is_intact(*it);
      }
      finished.splice(finished.end(), copies, it);
    }
    check_source(is_intact);
  }

  Clock everything() const {
    Clock clock{};
    for (int n = 0; n < kStreams; ++n) clock[n] = clocks[n][n];
    return clock;
  }
};

// Never destroyed, as tensors outlive static objects.
inline auto& the_timeline = *new Timeline;
inline auto& the_lock = *new std::mutex;

// The timeline, for one thread at a time.
class Locked {
  // Freeing a storage may take Python's lock, so this is emptied after ours is released.
  std::list<Copy> finished_;
  std::lock_guard<std::mutex> guard_{the_lock};

 public:
  Timeline* operator->() { return &the_timeline; }
  ~Locked() { finished_.swap(the_timeline.finished); }
};

}  // namespace second
