// The timeline as torch's PrivateUse1 backend. Each operator runs torch's CPU kernel on the
// device's memory, so results equal the CPU's and random numbers come from the CPU's generator.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "timeline.h"

namespace at::autocast {  // Its header takes as long to compile as all the rest.
Tensor cached_cast(ScalarType, const Tensor&, DeviceType);
ScalarType get_autocast_dtype(DeviceType);
}

namespace second {

using at::Tensor;
using c10::DispatchKey, c10::IValue, c10::OperatorHandle, c10::Stack;

const c10::Device kDevice(c10::kPrivateUse1, 0);
const c10::DispatchKeySet kDeviceKeys(DispatchKey::PrivateUse1), kHostKeys(DispatchKey::CPU);
thread_local int current_stream = 0;

char* host_address(const void* data) { return (char*)(uintptr_t(data) & ~kDeviceBit); }

// Memory

struct DeviceAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, kDevice};
    char* data = Locked()->allocate(size, current_stream);
    return {data + kDeviceBit, data, [](void* it) { Locked()->free((char*)it); }, kDevice};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    Locked timeline;
    Work work = timeline->begin(current_stream, "a copy of a storage");
    timeline->touch(work, {host_address(from), host_address(from) + size}, false);
    timeline->touch(work, {host_address(to), host_address(to) + size}, true);
    std::memcpy(host_address(to), host_address(from), size);
  }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (data) Locked()->blocks.at(host_address(data.get())).recorded_streams.insert(stream.id());
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    Counts counts = Locked()->counts;
    stats.allocated_bytes[0].current = counts.live;
    stats.allocated_bytes[0].peak = counts.peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
  void resetPeakStats(c10::DeviceIndex) override {
    Locked timeline;
    timeline->counts.peak = timeline->counts.live;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    Counts counts = Locked()->counts;
    int64_t total = std::min(counts.limit, int64_t{16} << 30);
    return {total - counts.live, total};
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
};

extern "C" void pin(char* data, size_t size) {
  Locked timeline;
  timeline->pinned[data] = size;
  timeline->counts.pinned += size;
}

extern "C" void unpin(char* data) {
  Locked timeline;
  timeline->counts.pinned -= timeline->pinned.extract(data).mapped();
}

// Like torch's own, it rounds up to a power of two.
struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    auto* data = static_cast<char*>(std::aligned_alloc(64, std::bit_ceil(std::max(size, 64ul))));
    std::memset(data, kPoison, size);
    pin(data, std::bit_ceil(size));
    return {data, data, [](void* it) { unpin((char*)it), std::free(it); }, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
};

auto& device_allocator = *new DeviceAllocator;
auto& pinned_allocator = *new PinnedAllocator;

void resize(const c10::Storage& storage, size_t size) {
  c10::DataPtr data = device_allocator.allocate(size);
  if (size_t kept = std::min(size, storage.nbytes()))
    device_allocator.copy_data(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  at::Device getDeviceFromPtr(void*) const override { return kDevice; }
  bool isPinnedPtr(const void* data) const override { return Locked()->is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  void resizePrivateUse1Bytes(const c10::Storage& it, size_t n) const override { resize(it, n); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
};

// Streams and events

struct Event {
  Clock clock;
  Work work;
  std::chrono::steady_clock::time_point time;
  bool was_polled;
};

// Work is unfinished when it is first polled, and finished the next time.
bool poll(const Clock& clock, bool& was_polled) {
  Locked timeline;
  if (std::ranges::equal(clock, timeline->host, std::less_equal())) return true;
  if ((was_polled = !was_polled)) return false;
  timeline->wait(clock);
  return true;
}

Clock clock_of(int stream) { return Locked()->clocks[stream]; }

struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;
  static Stream stream(int id) { return Stream(Stream::UNSAFE, kDevice, id); }

  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kDevice; }
  Device exchangeDevice(Device it) const override { return setDevice(it), kDevice; }
  void setDevice(Device it) const override { TORCH_CHECK(it.index() <= 0, "there is no ", it); }
  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getStream(Device) const override { return stream(current_stream); }
  Stream getDefaultStream(Device) const override { return stream(0); }
  Stream getStreamFromGlobalPool(Device it, bool) const override { return getNewStream(it, 0); }
  Stream getNewStream(Device, int) const override {
    static std::atomic<int> made;
    return stream(1 + made++ % (kStreams - 1));
  }
  Stream exchangeStream(Stream it) const override {
    return stream(std::exchange(current_stream, it.id()));
  }
  bool queryStream(const Stream& it) const override {
    static bool was_polled[kStreams];
    return poll(clock_of(it.id()), was_polled[it.id()]);
  }
  void synchronizeStream(const Stream& it) const override {
    Clock clock = clock_of(it.id());
    Locked()->wait(clock);
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    Locked timeline;
    timeline->wait(timeline->everything());
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& it) const override {
    device_allocator.recordStream(data, it);
  }

  void record(void** event, const Stream& it, c10::DeviceIndex, c10::EventFlag) const override {
    Locked timeline;
    if (!*event) *event = new Event;
    Work work = timeline->begin(it.id(), "an event");
    *(Event*)*event = {timeline->clocks[it.id()], work, std::chrono::steady_clock::now(), false};
  }
  void block(void* event, const Stream& it) const override {
    Locked timeline;
    if (event) Timeline::join(timeline->clocks[it.id()], ((Event*)event)->clock);
  }
  bool queryEvent(void* event) const override {
    return !event || poll(((Event*)event)->clock, ((Event*)event)->was_polled);
  }
  void synchronizeEvent(void* event) const override {
    if (event) Locked()->wait(((Event*)event)->clock);
  }
  double elapsedTime(void* start, void* stop, c10::DeviceIndex) const override {
    auto elapsed = ((Event*)stop)->time - ((Event*)start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete (Event*)event; }
};

// Operators

size_t bytes_spanned(const Tensor& it) {
  return at::detail::computeStorageNbytes(it.sizes(), it.strides(), it.itemsize());
}

Range range_of(const Tensor& it) {
  char* begin = host_address(it.storage().data()) + it.storage_offset() * it.itemsize();
  return {begin, begin + bytes_spanned(it)};
}

// A CPU tensor on the same memory.
Tensor host_view(const Tensor& it) {
  if (!it.numel()) return at::detail::empty_cpu(it.sizes(), it.scalar_type());
  c10::DataPtr data(host_address(it.storage().data()), c10::kCPU);
  c10::Storage storage({}, it.storage().nbytes(), std::move(data));
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kHostKeys, it.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(it.sizes(), it.strides(), it.storage_offset());
  view._set_conj(it.is_conj()), view._set_neg(it.is_neg());
  return view;
}

Tensor use(const Work& work, const Tensor& it, bool writes) {
  if (it.is_cpu()) return it;
  Locked()->touch(work, range_of(it), writes);
  return host_view(it);
}

Tensor empty_like(const Tensor& it, c10::ScalarType dtype) {
  if (it.is_non_overlapping_and_dense())
    return at::detail::empty_strided_generic(it.sizes(), it.strides(), &device_allocator,
                                             kDeviceKeys, dtype);
  return at::detail::empty_generic(it.sizes(), &device_allocator, kDeviceKeys, dtype, {});
}

// Replaces each tensor in an argument or a result.
void map_tensors(IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t n = 0; n < list.size(); ++n) {
      IValue item = list.get(n);
      map_tensors(item, function);
      list.set(n, item);
    }
    value = list;
  }
}

// For operators that only describe memory, the CPU's kernel serves as it is.
void describe(const OperatorHandle& op, Stack* stack) { op.redispatchBoxed(kHostKeys, stack); }

void compute(const OperatorHandle& op, Stack* stack) {
  const auto &arguments = op.schema().arguments(), &results = op.schema().returns();
  if (!results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite())
    return describe(op, stack);
  Work work = Locked()->begin(current_stream, op.schema().name().c_str());
  const Stack inputs = *stack;  // Keeps their memory alive.
  std::vector<std::pair<Tensor, Tensor>> written;
  const size_t first = stack->size() - arguments.size();
  for (size_t n = 0; n < arguments.size(); ++n) {
    IValue& value = (*stack)[first + n];
    bool writes = arguments[n].alias_info() && arguments[n].alias_info()->isWrite();
    bool are_indices = value.isOptionalTensorList();
    if (value.isDevice()) value = c10::Device(c10::kCPU);
    map_tensors(value, [&](const Tensor& it) {
      TORCH_CHECK(it.is_privateuseone() || (it.is_cpu() && (are_indices || !(writes || it.dim()))),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  kDevice, " and ", it.device(), " (argument ", arguments[n].name(), " of ",
                  work.name, ")");
      Tensor view = use(work, it, writes);
      if (writes) written.emplace_back(it, view);
      return view;
    });
  }
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  op.redispatchBoxed(kHostKeys, stack);
  for (auto& [tensor, view] : written) {
    if (tensor.sizes() == view.sizes()) continue;
    use(work, tensor.resize_(view.sizes()), true).copy_(view.clone());
  }
  for (size_t n = first; n < stack->size(); ++n)
    map_tensors((*stack)[n], [&](const Tensor& it) {
      for (auto& [tensor, view] : written)
        if (view.is_same(it)) return tensor;
      Tensor result = empty_like(it, it.scalar_type());
      use(work, result, true).copy_(it);
      return result;
    });
  bool returns_number = results.size() == 1 && (stack->back().isScalar() || stack->back().isBool());
  if (returns_number) Guard().synchronizeStream(Guard::stream(work.stream));
}

void copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return;
  const bool is_download = to.is_cpu(), crosses = is_download || from.is_cpu();
  const Tensor& host = is_download ? to : from;
  const Tensor& device = is_download ? from : to;
  // A GPU gathers or scatters other host tensors on the host, in pageable memory.
  non_blocking &= crosses && host.is_non_overlapping_and_dense() && host.sizes() == to.sizes() &&
                  !host.is_neg() && !host.is_conj();
  if (non_blocking && (from.dtype() != to.dtype() || from.sizes() != to.sizes() ||
                       from.strides() != to.strides() || device.is_neg() || device.is_conj())) {
    Tensor staged = empty_like(host, host.scalar_type());
    return copy(from, staged, true), copy(staged, to, true);
  }
  const char* name = !crosses ? "aten::copy_" : is_download ? "a copy to the host" : "a copy from the host";
  Work work = Locked()->begin(current_stream, name);
  if (crosses) {
    Locked timeline;
    Counts& counts = timeline->counts;
    ++(is_download ? counts.downloads : counts.uploads);
    (is_download ? counts.downloaded : counts.uploaded) += host.nbytes();
    counts.blocking_copies += !non_blocking || !timeline->is_pinned(range_of(host).begin);
    if (non_blocking && is_download)
      return timeline->download(work, range_of(from), range_of(to), host.storage());
    if (non_blocking) return timeline->upload(work, range_of(from), range_of(to), host.storage());
    timeline->wait(timeline->clocks[work.stream]);
    timeline->touch_host(work, range_of(host), is_download);
  }
  c10::impl::ExcludeDispatchKeyGuard no_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  Tensor source = use(work, from, false);
  use(work, to, true).copy_(source);
}

// The operator's arguments, taken off the stack.
Stack take(const OperatorHandle& op, Stack* stack) {
  return torch::jit::pop(*stack, op.schema().arguments().size());
}

c10::ScalarType dtype_or_default(const IValue& it) {
  return it.isNone() ? c10::get_default_dtype_as_scalartype() : it.toScalarType();
}

void empty(const OperatorHandle& op, Stack* stack) {
  Stack it = take(op, stack);
  auto format = it[5].isNone() ? c10::MemoryFormat::Contiguous : it[5].toMemoryFormat();
  stack->emplace_back(Tensor(at::detail::empty_generic(
      it[0].toDimVector(), &device_allocator, kDeviceKeys, dtype_or_default(it[1]), format)));
}

void empty_strided(const OperatorHandle& op, Stack* stack) {
  Stack it = take(op, stack);
  stack->emplace_back(Tensor(at::detail::empty_strided_generic(
      it[0].toDimVector(), it[1].toDimVector(), &device_allocator, kDeviceKeys,
      dtype_or_default(it[2]))));
}

void copy_from(const OperatorHandle& op, Stack* stack) {
  Stack it = take(op, stack);
  copy(it[0].toTensor(), it[1].toTensor(), it[2].toBool());
  stack->push_back(it[1]);
}

void resize_tensor(const OperatorHandle& op, Stack* stack) {
  const Tensor& tensor = stack->end()[-3].toTensor();
  size_t size = at::detail::computeStorageNbytesContiguous(
      stack->end()[-2].toDimVector(), tensor.itemsize(), tensor.storage_offset());
  if (size > tensor.storage().nbytes()) resize(tensor.storage(), size);
  describe(op, stack);
}

void record_stream(const OperatorHandle& op, Stack* stack) {
  Stack it = take(op, stack);
  device_allocator.recordStream(it[0].toTensor().storage().data_ptr(), it[1].toStream());
}

// `param.data = other` moves a parameter between the host and a GPU, so it does here too.
void can_swap_data(const OperatorHandle& op, Stack* stack) {
  auto is_plain = [](const IValue& value) {
    const Tensor& it = value.toTensor();
    return it.layout() == c10::kStrided && (it.is_cpu() || it.is_privateuseone());
  };
  Stack it = take(op, stack);
  stack->emplace_back(is_plain(it[0]) && is_plain(it[1]));
}

// Autocast, with torch's own cache of the weights' casts.
template <bool lowers>
void autocast(const OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(DispatchKey::AutocastPrivateUse1);
  auto dtype = lowers ? at::autocast::get_autocast_dtype(c10::kPrivateUse1) : c10::kFloat;
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value)
    map_tensors(*value, [&](const Tensor& it) {
      return at::autocast::cached_cast(dtype, it, c10::kPrivateUse1);
    });
  op.callBoxed(stack);
}

using Kernel = c10::KernelFunction;

template <Kernel::BoxedKernelFunction* function>
void implement(DispatchKey key, const c10::OperatorName& name) {
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
      name, key, Kernel::makeFromBoxedFunction<function>(), {}, nullptr, "second device"));
}

void implement_operator(const OperatorHandle& op) {
  static const std::set<std::string> lowered = {
      "addbmm", "addmm", "addmv", "baddbmm", "bmm", "conv1d", "conv2d", "conv3d",
      "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolution", "einsum",
      "linear", "matmul", "mm", "mv", "scaled_dot_product_attention"};
  static const std::set<std::string> widened = {
      "binary_cross_entropy_with_logits", "cumsum", "exp", "group_norm", "l1_loss", "layer_norm",
      "log", "log_softmax", "mse_loss", "nll_loss", "pow", "rsqrt", "softmax", "softplus", "sum"};
  // Composite operators that would choose another kernel than the CPU's.
  static const std::set<std::string> whole = {"convolution", "convolution_backward"};

  const c10::OperatorName& full = op.operator_name();
  const std::string name = full.name.substr(std::strlen("aten::"));
  const auto key = DispatchKey::PrivateUse1;
  if (!op.schema().is_mutable()) {
    if (lowered.count(name)) implement<autocast<true>>(DispatchKey::AutocastPrivateUse1, full);
    if (widened.count(name)) implement<autocast<false>>(DispatchKey::AutocastPrivateUse1, full);
  }
  const bool has_cpu_kernel = op.hasKernelForDispatchKey(DispatchKey::CPU) &&
                              !op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
  if (name == "_copy_from" && full.overload_name.empty()) implement<copy_from>(key, full);
  else if (name == "_has_compatible_shallow_copy_type") implement<can_swap_data>(key, full);
  else if (name == "record_stream") implement<record_stream>(key, full);
  else if (!has_cpu_kernel && !whole.count(name)) return;
  else if (name == "empty") implement<empty>(key, full);
  else if (name == "empty_strided") implement<empty_strided>(key, full);
  else if (name == "resize_") implement<resize_tensor>(key, full);
  else if (name == "set_" || name == "is_set_to") implement<describe>(key, full);
  else implement<compute>(key, full);
}

extern "C" Counts* install() {
  c10::SetAllocator(c10::kPrivateUse1, &device_allocator);
  c10::impl::DeviceGuardImplRegistrar(c10::kPrivateUse1, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  auto& dispatcher = c10::Dispatcher::singleton();
  new c10::RegistrationHandleRAII(dispatcher.registerFallback(
      DispatchKey::AutocastPrivateUse1, Kernel::makeFallthrough(), "second device"));
  for (const c10::OperatorName& name : dispatcher.getAllOpNames())
    if (auto op = dispatcher.findSchema(name); op && name.name.starts_with("aten::"))
      implement_operator(*op);
  return &the_timeline.counts;
}

// Forgets the work and the faults that an earlier test has left.
extern "C" void forget() {
  Locked timeline;
  timeline->host = timeline->everything();
  timeline->finished.splice(timeline->finished.end(), timeline->copies);
  timeline->users_of_freed = {};
  current_stream = 0;
}

}  // namespace second
