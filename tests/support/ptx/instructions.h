// What each PTX instruction does, with a GPU's arithmetic. An unknown one gets no handler.
#include <limits>
#include <type_traits>

// An opcode such as "cvt.rn.f32.s32", in parts.
struct Opcode {
  std::string name;
  std::vector<std::string> types, modifiers;
  bool is(const char* other) const { return name == other; }
  // Removes the modifier, so that the parser can refuse any that nothing took.
  bool take(const char* modifier) { return std::erase(modifiers, modifier); }
};

#define HANDLER [](const Instruction& it, Register* registers, u32 lanes)
#define OPERAND(number) registers[it.operands[number]]
// Sets the first operand to an expression in the others: a and b of type T, c of type C, and d.
#define LANEWISE_WITH(T, C, ...)                                                           \
  Handler(HANDLER {                                                                        \
    u64 *out = OPERAND(0), *as_ = OPERAND(1), *bs = OPERAND(2), *cs = OPERAND(3);          \
    EACH_LANE(lanes) {                                                                     \
      const T a = as<T>(as_[lane]), b = as<T>(bs[lane]);                                   \
      const C c = as<C>(cs[lane]);                                                         \
      const u32 d = OPERAND(4)[lane];                                                      \
      out[lane] = bits_of(__VA_ARGS__);                                                    \
    }                                                                                      \
  })
#define LANEWISE(...) LANEWISE_WITH(T, T, __VA_ARGS__)

// Floats.

// Every float32 NaN that a GPU computes has the same bits.
static float result(float x) { return x != x ? as<float>(0x7fffffff) : x; }
static double result(double x) { return x; }
template <class T> T flushed(T x) { return fabs(x) < std::numeric_limits<T>::min() ? copysign(T(0), x) : x; }

// Rounds to 24 bits, and for one value in four in the wrong direction.
static double approximate(double exact) {
  const u64 bits = bits_of(exact), dropped = bits % (1 << 29);
  if (!dropped || !isfinite(exact)) return exact;
  const bool is_wrong = bits * 0x9e3779b97f4a7c15 >> 62 == 0;
  return as<double>(bits - dropped + (((dropped >> 28) ^ is_wrong) << 29));
}
// The approximations of doubles read and write the high word only.
static double high_word(double x) { return as<double>(bits_of(flushed(x)) >> 32 << 32); }

template <class T> Handler comparison(Opcode& op) {
  if (op.take("eq")) return LANEWISE(a == b);
  if (op.take("ne")) return LANEWISE(a < b || a > b);
  if (op.take("lt") || op.take("lo")) return LANEWISE(a < b);
  if (op.take("le") || op.take("ls")) return LANEWISE(a <= b);
  if (op.take("gt") || op.take("hi")) return LANEWISE(a > b);
  if (op.take("ge") || op.take("hs")) return LANEWISE(a >= b);
  if constexpr (std::is_floating_point_v<T>) {
    if (op.take("equ")) return LANEWISE(!(a < b || a > b));
    if (op.take("neu")) return LANEWISE(a != b);
    if (op.take("ltu")) return LANEWISE(!(a >= b));
    if (op.take("leu")) return LANEWISE(!(a > b));
    if (op.take("gtu")) return LANEWISE(!(a <= b));
    if (op.take("geu")) return LANEWISE(!(a < b));
    if (op.take("nan")) return LANEWISE(a != a || b != b);
    if (op.take("num")) return LANEWISE(a == a && b == b);
  }
  return nullptr;
}

template <class T> Handler approximation(Opcode& op) {
  const bool flushes = op.take("ftz");
  if constexpr (sizeof(T) == 8) {
    if (op.is("rcp") && flushes) return LANEWISE(high_word(1 / high_word(a)));
    if (op.is("rsqrt") && flushes) return LANEWISE(high_word(1 / sqrt(high_word(a))));
  } else if (flushes) {
    if (op.is("rcp")) return LANEWISE(result(flushed(T(approximate(1.0 / flushed(a))))));
    if (op.is("sqrt")) return LANEWISE(result(T(approximate(sqrt(double(flushed(a)))))));
  } else {
    if (op.is("rcp")) return LANEWISE(result(T(approximate(1.0 / a))));
    if (op.is("sqrt")) return LANEWISE(result(T(approximate(sqrt(double(a))))));
    if (op.is("div")) return LANEWISE(result(T(a * approximate(1.0 / b))));
  }
  return nullptr;
}

template <class T> Handler on_floats(Opcode& op) {
  if (op.is("setp")) return comparison<T>(op);
  if (op.take(op.is("div") ? "full" : "approx")) return approximation<T>(op);
  op.take("rn");
  if (op.is("add")) return LANEWISE(result(a + b));
  if (op.is("sub")) return LANEWISE(result(a - b));
  if (op.is("mul")) return LANEWISE(result(a * b));
  if (op.is("div")) return LANEWISE(result(a / b));
  if (op.is("fma")) return LANEWISE(result(fma(a, b, c)));
  if (op.is("rcp")) return LANEWISE(result(1 / a));
  if (op.is("sqrt")) return LANEWISE(result(sqrt(a)));
  if (op.is("neg")) return LANEWISE(-a);
  if (op.is("abs")) return LANEWISE(fabs(a));
  if (op.is("copysign")) return LANEWISE(copysign(b, a));
  if (op.is("min") && op.take("NaN")) return LANEWISE(result(a != a || a < b ? a : b));
  if (op.is("max") && op.take("NaN")) return LANEWISE(result(a != a || a > b ? a : b));
  if (op.is("min")) return LANEWISE(result(b != b || a < b ? a : b));
  if (op.is("max")) return LANEWISE(result(b != b || a > b ? a : b));
  return nullptr;
}

// Integers.

static u64 low_bits(u32 count) { return count > 63 ? ~0ull : (1ull << count) - 1; }

template <class T> T bit_field(T x, u32 start, u32 length) {
  const u64 field = u64(x >> (start < 8 * sizeof x ? start : 8 * sizeof x - 1)) & low_bits(length);
  if (!std::is_signed_v<T>) return start < 8 * sizeof x ? field : 0;
  return length && field >> (length - 1) & 1 ? field | ~low_bits(length) : field;
}

static u64 reversed(u64 x, int width) {
  u64 out = 0;
  while (width--) out = out << 1 | (x & 1), x >>= 1;
  return out;
}

static u32 permuted(u64 bytes, u32 selector) {
  u32 out = 0;
  for (int n = 0; n < 4; ++n, selector >>= 4) {
    const u8 byte = bytes >> 8 * (selector & 7);
    out |= u32(selector & 8 ? u8(int8_t(byte) >> 7) : byte) << 8 * n;
  }
  return out;
}

template <class T> Handler on_integers(Opcode& op) {
  constexpr u32 WIDTH = 8 * sizeof(T);
  typedef std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128> Wide;
  if (op.is("setp")) return comparison<T>(op);
  if (op.is("add")) return LANEWISE(u64(a) + u64(b));
  if (op.is("sub")) return LANEWISE(u64(a) - u64(b));
  if (op.is("neg")) return LANEWISE(-u64(a));
  if (op.is("abs")) return LANEWISE(a < 0 ? -u64(a) : u64(a));
  if (op.is("min")) return LANEWISE(a < b ? a : b);
  if (op.is("max")) return LANEWISE(a > b ? a : b);
  if (op.is("mul") && op.take("hi")) return LANEWISE(u64(Wide(a) * b >> WIDTH));
  if (op.is("mul") && (op.take("lo") || op.take("wide"))) return LANEWISE(u64(a) * u64(b));
  if (op.is("mad") && (op.take("lo") || op.take("wide"))) return LANEWISE_WITH(T, u64, u64(a) * u64(b) + c);
  if (op.is("div")) return LANEWISE(b ? T(Wide(a) / b) : T(-1));
  if (op.is("rem")) return LANEWISE(b ? T(Wide(a) % b) : T(-1));
  if (op.is("shr")) return LANEWISE(u32(b) < WIDTH ? T(a >> u32(b)) : T(-(a < 0)));
  if (op.is("bfe")) return LANEWISE(bit_field(a, u8(b), u8(c)));
  if constexpr (std::is_unsigned_v<T>) {
    if (op.is("and")) return LANEWISE(a & b);
    if (op.is("or")) return LANEWISE(a | b);
    if (op.is("xor")) return LANEWISE(a ^ b);
    if (op.is("not")) return op.types[0] == "pred" ? LANEWISE(!a) : LANEWISE(~a);
    if (op.is("shl")) return LANEWISE(u32(b) < WIDTH ? u64(a) << u32(b) : 0);
    if (op.is("popc")) return LANEWISE(__builtin_popcountll(a));
    if (op.is("clz")) return LANEWISE(a ? __builtin_clzll(a) - (64 - WIDTH) : WIDTH);
    if (op.is("brev")) return LANEWISE(reversed(a, WIDTH));
    if (op.is("bfi")) return LANEWISE(u8(c) < WIDTH ? b ^ ((b ^ u64(a) << u8(c)) & low_bits(u8(d)) << u8(c)) : b);
    if (op.is("prmt")) return LANEWISE(permuted(u64(b) << 32 | a, c));
    if (op.is("shf") && op.take("wrap")) {
      if (op.take("l")) return LANEWISE((u64(b) << 32 | a) << (c & 31) >> 32);
      if (op.take("r")) return LANEWISE((u64(b) << 32 | a) >> (c & 31));
    }
  }
  return nullptr;
}

// Calls `choose` with a value of the type that has this name in PTX.
template <class F> Handler with_integer_type(const std::string& name, F choose) {
  if (name == "s8") return choose(int8_t());
  if (name == "s16") return choose(int16_t());
  if (name == "s32") return choose(int32_t());
  if (name == "s64") return choose(int64_t());
  if (name == "u8" || name == "b8" || name == "pred") return choose(u8());
  if (name.ends_with("16")) return choose(u16());
  return name.ends_with("32") ? choose(u32()) : choose(u64());
}

// Conversions.

template <class T> T saturated(double x, bool from_double) {
  typedef std::numeric_limits<T> Limits;
  if (x != x) return from_double || sizeof(T) == 8 ? T(1ull << (8 * sizeof(T) - 1)) : 0;
  return x <= Limits::min() ? Limits::min() : x >= double(Limits::max()) ? Limits::max() : T(x);
}

template <class T> Handler from_float(Opcode& op) {
  const std::string& to = op.types[0];
  if (to == op.types[1]) {
    if (op.take("rni")) return LANEWISE(result(rint(a)));
    if (op.take("rzi")) return LANEWISE(result(trunc(a)));
    if (op.take("rmi")) return LANEWISE(result(floor(a)));
    if (op.take("rpi")) return LANEWISE(result(ceil(a)));
    return op.take("sat") ? LANEWISE(a > 1 ? T(1) : a > 0 ? a : T(0)) : nullptr;
  }
  op.take("rn");
  if (to == "f64") return LANEWISE(double(a));
  if (to == "f32") return LANEWISE(result(float(a)));
  if (to == "f16") return LANEWISE(a != a ? u16(0x7fff) : __builtin_bit_cast(u16, _Float16(a)));
  return with_integer_type(to, [&]<class To>(To) -> Handler {
    if (op.take("rni")) return LANEWISE(saturated<To>(rint(a), sizeof(T) == 8));
    return op.take("rzi") ? LANEWISE(saturated<To>(trunc(a), sizeof(T) == 8)) : nullptr;
  });
}

static Handler conversion(Opcode& op) {
  const std::string &to = op.types[0], &from = op.types[1];
  if (from == "f32") return from_float<float>(op);
  if (from == "f64") return from_float<double>(op);
  if (from == "f16") return to == "f32" ? LANEWISE_WITH(_Float16, u8, result(float(a))) : nullptr;
  return with_integer_type(from, [&]<class T>(T) -> Handler {
    if (to == "f32" && op.take("rn")) return LANEWISE(float(a));
    if (to == "f64" && op.take("rn")) return LANEWISE(double(a));
    if (to == "s8") return LANEWISE(int8_t(a));
    if (to == "u8") return LANEWISE(u8(a));
    if (to == "s16") return LANEWISE(int16_t(a));
    if (to == "u16") return LANEWISE(u16(a));
    return to[0] == 'f' ? nullptr : LANEWISE(a);
  });
}

// A move whose source or destination is a list in braces packs or unpacks a register.
static Handler packing(bool packs) {
  static constexpr auto part_width = [](const Instruction& it) { return it.offset / (it.count - 1); };
  if (packs) return HANDLER {
    EACH_LANE(lanes) {
      u64 whole = 0;
      for (int n = it.count - 1; n; --n) whole = whole << part_width(it) | (OPERAND(n)[lane] & low_bits(part_width(it)));
      OPERAND(0)[lane] = whole;
    }
  };
  return HANDLER {
    EACH_LANE(lanes) {
      const u64 whole = OPERAND(it.count - 1)[lane];
      for (int n = 0; n < it.count - 1; ++n) OPERAND(n)[lane] = whole >> n * part_width(it);
    }
  };
}

// Memory. All state spaces share the host's addresses, and every access is seen at once.

template <class T> Handler on_memory(Opcode& op) {
  for (auto ignored : {"global", "param", "local", "volatile", "nc", "v2", "v4", "relaxed", "gpu", "sys"}) op.take(ignored);
  if (op.is("ld")) return HANDLER {
    const int count = it.count - 1;
    EACH_LANE(lanes) {
      const T* values = (T*)checked(OPERAND(count)[lane] + it.offset, count * sizeof(T));
      for (int n = 0; n < count; ++n) OPERAND(n)[lane] = values[n];
    }
  };
  if (op.is("st")) return HANDLER {
    const int count = it.count - 1;
    EACH_LANE(lanes) {
      T* values = (T*)checked(OPERAND(0)[lane] + it.offset, count * sizeof(T));
      for (int n = 0; n < count; ++n) values[n] = OPERAND(n + 1)[lane];
    }
  };
  if (op.types[0][0] != 'f' && op.take("add")) return HANDLER {
    EACH_LANE(lanes) {
      T* sum = (T*)checked(OPERAND(1)[lane] + it.offset, sizeof(T));
      const T old = *sum;
      *sum += OPERAND(2)[lane];
      OPERAND(0)[lane] = old;
    }
  };
  return nullptr;
}

// Instructions of a whole warp. The last operand names the lanes that take part.

#define REDUCTION(T, ...)                                        \
  Handler(HANDLER {                                              \
    T a = as<T>(OPERAND(1)[0]);                                  \
    EACH_LANE(~1u) {                                             \
      const T b = as<T>(OPERAND(1)[lane]);                       \
      a = __VA_ARGS__;                                           \
    }                                                            \
    EACH_LANE(lanes) OPERAND(0)[lane] = a;                       \
  })

template <bool IS_BUTTERFLY> void shuffle(const Instruction& it, Register* registers, u32 lanes) {
  const int source = it.count - 4;  // A predicate may follow the result.
  Register values;
  memcpy(values, OPERAND(source), sizeof values);
  EACH_LANE(lanes) {
    if (u32(OPERAND(source + 2)[lane]) != 31) throw Trap{ILLEGAL_INSTRUCTION, "a shuffle within part of a warp"};
    const u32 from = (OPERAND(source + 1)[lane] ^ (IS_BUTTERFLY ? lane : 0)) % 32;
    OPERAND(source - 1)[lane] = true;
    OPERAND(0)[lane] = values[from];
  }
}

static Handler collective(Opcode& op) {
  if (op.is("bar")) return op.take("warp") ? Handler(HANDLER {}) : nullptr;
  if (op.is("shfl")) return op.take("bfly") ? shuffle<true> : op.take("idx") ? shuffle<false> : nullptr;
  if (op.is("vote")) return op.take("all") ? REDUCTION(bool, a && b) : op.take("any") ? REDUCTION(bool, a || b) : nullptr;
  if (op.take("add")) return REDUCTION(u32, a + b);
  if (op.types[0] != "s32") return nullptr;
  return op.take("min") ? REDUCTION(int, a < b ? a : b) : op.take("max") ? REDUCTION(int, a > b ? a : b) : nullptr;
}

static Handler plain(Opcode& op) {
  if (op.is("trap")) return HANDLER { throw Trap{LAUNCH_FAILED, "a trap"}; };
  if (op.is("membar") || op.is("fence")) return op.modifiers.clear(), Handler(HANDLER {});
  if (op.types.empty()) return nullptr;
  if (op.is("cvta")) op.modifiers.clear();
  if (op.is("mov") && op.types[0] == "pred") return LANEWISE_WITH(u8, u8, a != 0);
  if (op.is("mov") || op.is("cvta")) return LANEWISE_WITH(u64, u64, a);
  if (op.is("selp")) return LANEWISE_WITH(u64, u8, c ? a : b);
  if (op.is("cvt")) return conversion(op);
  if (op.is("ld") || op.is("st") || op.is("atom"))
    return with_integer_type(op.types[0], [&]<class T>(T) { return on_memory<T>(op); });
  if (op.types[0] == "f32") return on_floats<float>(op);
  if (op.types[0] == "f64") return on_floats<double>(op);
  if (op.types[0] == "f16") return nullptr;
  if (op.types[0] == "pred") return on_integers<u16>(op);
  return with_integer_type(op.types[0], [&]<class T>(T) -> Handler {
    if constexpr (sizeof(T) == 1) return nullptr; else return on_integers<T>(op);
  });
}
