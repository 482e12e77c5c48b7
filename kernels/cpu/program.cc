#include "program.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <stdexcept>

#include "simd_math.h"

namespace portakern {
namespace {

constexpr int32_t kMostRegisters = 1024;

template <auto kFunction, class Result, class... Vectors, size_t... kIndex>
PK_INLINE void MapEach(Result (*)(Vectors...), std::index_sequence<kIndex...>,
                       const TileView* inputs, float* to, TileShape shape) {
  const TileView views[] = {inputs[kIndex]...};
  for (int64_t row = 0; row < shape.height; ++row, to += shape.width) {
    for (int64_t lane = 0; lane < shape.width; lane += kLanes) {
      Write(to + lane, kFunction(views[kIndex].template At<Vectors>(row, lane)...));
    }
  }
}

template <class Result, class... Vectors>
constexpr int ArityOf(Result (*)(Vectors...)) {
  return sizeof...(Vectors);
}

template <auto kFunction>
void Map(const TileView* inputs, float* const* outputs, TileShape shape) {
  MapEach<kFunction>(kFunction, std::make_index_sequence<ArityOf(kFunction)>{}, inputs, outputs[0],
                     shape);
}

template <class Vector>
Vector Add(Vector a, Vector b) {
  return a + b;
}
template <class Vector>
Vector Subtract(Vector a, Vector b) {
  return a - b;
}
template <class Vector>
Vector Multiply(Vector a, Vector b) {
  return a * b;
}
template <class Vector>
I32 Equal(Vector a, Vector b) {
  return a == b;
}
template <class Vector>
I32 Less(Vector a, Vector b) {
  return a < b;
}
template <class Vector>
I32 AtMost(Vector a, Vector b) {
  return a <= b;
}
template <class Vector>
F32 Converted(Vector value) {
  return __builtin_convertvector(value, F32);
}

F32 Divide(F32 a, F32 b) { return a / b; }
U32 And(U32 a, U32 b) { return a & b; }
U32 Or(U32 a, U32 b) { return a | b; }
U32 Xor(U32 a, U32 b) { return a ^ b; }
U32 Select(U32 condition, U32 yes, U32 no) { return (condition & yes) | (~condition & no); }

// From here on, the cases that C++ leaves open are as XLA defines them.
U32 ShiftLeft(U32 a, U32 bits) { return bits < 32 ? a << (bits & 31) : U32{}; }
U32 ShiftRight(U32 a, U32 bits) { return bits < 32 ? a >> (bits & 31) : U32{}; }
I32 ShiftRightSigned(I32 a, U32 bits) { return a >> BitCast<I32>(Min(bits, U32{} + 31)); }

template <class Vector>
Vector Quotient(Vector a, Vector b) {
  for (int i = 0; i < kLanes; ++i) a[i] = b[i] == 0 ? -1 : int64_t{a[i]} / b[i];
  return a;
}

template <class Vector>
Vector Remainder(Vector a, Vector b) {
  for (int i = 0; i < kLanes; ++i) a[i] = b[i] == 0 ? a[i] : int64_t{a[i]} % b[i];
  return a;
}

PK_INLINE I32 IsNan(F32 value) { return BitCast<I32>(Abs(value)) > 0x7f800000; }
F32 Maximum(F32 a, F32 b) { return IsNan(a) ? a : Max(a, b); }
F32 Minimum(F32 a, F32 b) { return IsNan(a) ? a : Min(a, b); }

I32 Truncated(F32 value) {
  const I32 inside = __builtin_convertvector(Abs(value) < 0x1p31F ? value : F32{}, I32);
  return value >= 0x1p31F ? Splat(INT32_MAX) : value <= -0x1p31F ? Splat(INT32_MIN) : inside;
}

template <class Narrow>
F32 RoundedTo(F32 value) {
  Narrow narrow[kLanes];
  Store(narrow, value);
  return Load(narrow);
}

F32 AnyExp(F32 x) {
  const I32 is_large = x > 80.0F;
  const F32 power = Exp(is_large ? Min(Splat(100.0F), x) - 16.0F : x);
  return is_large ? power * 8886110.5F : power;
}

// It makes up for the rounding of the sum.
F32 LogOnePlus(F32 x) {
  const F32 sum = x + 1.0F;
  return ((sum == 1.0F) | (sum == kInfinity)) ? x : Log(sum) * (x / (sum - 1.0F));
}

template <float (*kFunction)(float)>
F32 ByLane(F32 x) {
  for (int i = 0; i < kLanes; ++i) x[i] = kFunction(x[i]);
  return x;
}

template <float (*kFunction)(float, float)>
F32 ByLanes(F32 x, F32 y) {
  for (int i = 0; i < kLanes; ++i) x[i] = kFunction(x[i], y[i]);
  return x;
}

// Takes the key's two words and the counter's. Several rows go together, as each round must wait
// for the one before.
void Threefry(const TileView* inputs, float* const* outputs, TileShape shape) {
  constexpr int kRows = 4, kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  for (int64_t first = 0; first < shape.height; first += kRows) {
    for (int64_t lane = 0; lane < shape.width; lane += kLanes) {
      U32 keys[kRows][3], x[kRows], y[kRows];
      const auto row_of = [&](int r) { return std::min(first + r, shape.height - 1); };
      PK_UNROLL for (int r = 0; r < kRows; ++r) {
        for (int i = 0; i < 2; ++i) keys[r][i] = inputs[i].At<U32>(row_of(r), lane);
        keys[r][2] = keys[r][0] ^ keys[r][1] ^ 0x1bd11bdaU;
        x[r] = inputs[2].At<U32>(row_of(r), lane) + keys[r][0];
        y[r] = inputs[3].At<U32>(row_of(r), lane) + keys[r][1];
      }
      PK_UNROLL for (uint32_t turn = 1; turn <= 5; ++turn) {
        PK_UNROLL for (const int bits : kRotations[(turn - 1) % 2]) {
          PK_UNROLL for (int r = 0; r < kRows; ++r) {
            x[r] += y[r];
            y[r] = (y[r] << bits | y[r] >> (32 - bits)) ^ x[r];
          }
        }
        PK_UNROLL for (int r = 0; r < kRows; ++r) {
          x[r] += keys[r][turn % 3];
          y[r] += keys[r][(turn + 1) % 3] + turn;
        }
      }
      PK_UNROLL for (int r = 0; r < kRows; ++r) {
        Write(outputs[0] + row_of(r) * shape.width + lane, x[r]);
        Write(outputs[1] + row_of(r) * shape.width + lane, y[r]);
      }
    }
  }
}

struct Named {
  std::string_view name;
  Instruction instruction;
};

template <auto kFunction>
constexpr Instruction kMap{Access::kNone, Map<kFunction>, 1, ArityOf(kFunction)};

constexpr Named kInstructions[] = {
    {"constant", {Access::kConstant, nullptr, 1, 0, 1}},
    {"input", {Access::kInput, nullptr, 1, 0, 1}},
    {"element", {Access::kElement, nullptr, 1, 0, 1}},
    {"diagonal", {Access::kDiagonal, nullptr, 1, 0, 3}},
    {"take", {Access::kTake, nullptr, 1, 1, 1}},
    {"result", {Access::kResult, nullptr, 0, 1, 0}},
    {"add_to_element", {Access::kAddElement, nullptr, 0, 1, 1}},
    {"add_to_diagonal", {Access::kAddDiagonal, nullptr, 0, 1, 3}},
    {"add_to_take", {Access::kAddTake, nullptr, 0, 2, 1}},
    {"threefry2x32", {Access::kNone, Threefry, 2, 4}},
    {"select", kMap<Select>},
    {"and", kMap<And>},
    {"or", kMap<Or>},
    {"xor", kMap<Xor>},
    {"shift_left", kMap<ShiftLeft>},
    {"shift_right_logical", kMap<ShiftRight>},
    {"shift_right_arithmetic", kMap<ShiftRightSigned>},
    // The first letter is the kind of number. Signed ones wrap as unsigned ones do.
    {"f_add", kMap<Add<F32>>},
    {"f_sub", kMap<Subtract<F32>>},
    {"f_mul", kMap<Multiply<F32>>},
    {"f_div", kMap<Divide>},
    {"f_max", kMap<Maximum>},
    {"f_min", kMap<Minimum>},
    {"f_eq", kMap<Equal<F32>>},
    {"f_lt", kMap<Less<F32>>},
    {"f_le", kMap<AtMost<F32>>},
    {"f_to_int32", kMap<Truncated>},
    {"f_to_bfloat16", kMap<RoundedTo<BFloat16>>},
    {"f_to_float16", kMap<RoundedTo<Float16>>},
    {"f_exp", kMap<AnyExp>},
    {"f_log", kMap<Log>},
    {"f_log1p", kMap<LogOnePlus>},
    {"f_tanh", kMap<Tanh>},
    {"f_logistic", kMap<Sigmoid>},
    {"f_sqrt", kMap<ByLane<sqrtf>>},
    {"f_floor", kMap<ByLane<floorf>>},
    {"f_ceil", kMap<ByLane<ceilf>>},
    {"f_round_away", kMap<ByLane<roundf>>},
    {"f_round_even", kMap<ByLane<nearbyintf>>},
    {"f_exp2", kMap<ByLane<exp2f>>},
    {"f_expm1", kMap<ByLane<expm1f>>},
    {"f_erf", kMap<ByLane<erff>>},
    {"f_erfc", kMap<ByLane<erfcf>>},
    {"f_sin", kMap<ByLane<sinf>>},
    {"f_cos", kMap<ByLane<cosf>>},
    {"f_pow", kMap<ByLanes<powf>>},
    {"f_rem", kMap<ByLanes<fmodf>>},
    {"u_add", kMap<Add<U32>>},
    {"u_sub", kMap<Subtract<U32>>},
    {"u_mul", kMap<Multiply<U32>>},
    {"u_div", kMap<Quotient<U32>>},
    {"u_rem", kMap<Remainder<U32>>},
    {"u_max", kMap<Max<U32>>},
    {"u_min", kMap<Min<U32>>},
    {"u_eq", kMap<Equal<U32>>},
    {"u_lt", kMap<Less<U32>>},
    {"u_le", kMap<AtMost<U32>>},
    {"u_to_float32", kMap<Converted<U32>>},
    {"i_div", kMap<Quotient<I32>>},
    {"i_rem", kMap<Remainder<I32>>},
    {"i_max", kMap<Max<I32>>},
    {"i_min", kMap<Min<I32>>},
    {"i_lt", kMap<Less<I32>>},
    {"i_le", kMap<AtMost<I32>>},
    {"i_to_float32", kMap<Converted<I32>>},
};

void Check(bool condition) {
  if (!condition) throw std::invalid_argument("a mod's program is malformed");
}

std::string_view NextWord(std::string_view& text) {
  const std::string_view word = text.substr(0, text.find(' '));
  text.remove_prefix(std::min(word.size() + 1, text.size()));
  return word;
}

int32_t NextNumber(std::string_view& text, int64_t lowest, int64_t end) {
  const std::string_view word = NextWord(text);
  int32_t number = 0;
  const std::errc error = std::from_chars(word.data(), word.data() + word.size(), number).ec;
  Check(error == std::errc{} && lowest <= number && number < end);
  return number;
}

}  // namespace

Program::Program(std::string_view text, int64_t inputs, int64_t operands) {
  while (!text.empty()) {
    const std::string_view name = NextWord(text);
    const Named* found = std::find_if(std::begin(kInstructions), std::end(kInstructions),
                                      [&](const Named& each) { return each.name == name; });
    Check(found != std::end(kInstructions));
    Instruction& each = instructions_.emplace_back(found->instruction);
    const int64_t written = registers_;
    for (int i = 0; i < each.output_count; ++i) {
      each.outputs[i] = NextNumber(text, 0, std::min<int64_t>(registers_ + 1, kMostRegisters));
      registers_ = std::max<int64_t>(registers_, each.outputs[i] + 1);
    }
    for (int i = 0; i < each.input_count; ++i) each.inputs[i] = NextNumber(text, 0, written);
    for (int i = 0; i < each.number_count; ++i) {
      each.numbers[i] =
          each.access == Access::kConstant
              ? NextNumber(text, INT32_MIN, int64_t{INT32_MAX} + 1)
              : NextNumber(text, 0, each.access == Access::kInput ? inputs : operands);
    }
    Check((each.access == Access::kResult) == text.empty());
  }
}

bool Program::ReadsInput(int32_t number) const {
  return std::any_of(instructions_.begin(), instructions_.end(), [&](const Instruction& each) {
    return each.access == Access::kInput && each.numbers[0] == number;
  });
}

}  // namespace portakern
