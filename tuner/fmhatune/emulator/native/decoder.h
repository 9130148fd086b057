// What an instruction family uses to turn a statement into an Inst.
//
// A family takes the modifiers and operands that it understands. Anything left over makes the instruction unsupported.
#pragma once

#include "program.h"

struct Type {
  enum Kind { Untyped, Unsigned, Signed, Float, Half, BFloat, Predicate } kind;
  u32 bits;       // Of the whole operand.
  u32 count = 1;  // 2 for packed types.

  bool integer() const { return kind <= Signed; }
  u32 slots() const { return (bits + 31) / 32; }
  bool operator==(const Type&) const = default;
};

constexpr Type PRED{Type::Predicate, 1};
constexpr Type B16{Type::Untyped, 16};
constexpr Type B32{Type::Untyped, 32};
constexpr Type B64{Type::Untyped, 64};
constexpr Type B128{Type::Untyped, 128};
constexpr Type F32{Type::Float, 32};

class Decoder {
 public:
  Program& program;
  Inst inst;
  string_view mnemonic;

  explicit Decoder(Program& program);
  void decode(const Statement& statement);

  // These consume modifiers. `take` says whether one was there, and `need` makes a form without it unsupported.
  bool take(string_view modifier);
  int pick(std::initializer_list<string_view> choices);  // The index of the one taken, or -1.
  void need(string_view modifier);
  string_view take_prefixed(string_view prefix);  // The rest of a modifier that starts so, or nothing.
  bool ends_with(string_view modifier) const { return !modifiers.empty() && modifiers.back() == modifier; }
  Type type();
  Type last_type() const;  // Without taking it.
  Space space();
  u32 cta_group();  // 0 if it is not given.

  // These consume operands, in order, and record the instruction's registers. `source` and `dest` give a first slot.
  size_t operands_left() const { return statement->operands.size() - position; }
  const Operand& peek() const;
  const Operand& operand();
  u32 source(const Operand& from, Type type);
  u32 source(Type type) { return source(operand(), type); }
  u32 dest(const Operand& to, Type type);
  u32 dest(Type type) { return dest(operand(), type); }
  u32 sources(Type type);  // A list or a single operand. Gives the count.
  u32 dests(Type type);
  u32 slots_of(const Operand& operand);  // The slots of the register that an operand names, or 0.
  bool is_predicate(const Operand& operand) {
    return operand.kind == Operand::Name && find_register(operand.text).bits == 1;
  }
  void constant(u32 value) { inst.in.push_back(literal(value, 1)); }
  i64 immediate();
  AddressOperand address(const Operand& base);
  AddressOperand address();
  u32 label();
  vector<u32> label_table();  // The labels of a .branchtargets directive.
  void member_mask();
  void aligned();

  void require(bool condition, const char* what = "this form") const;
  [[noreturn]] void malformed(const string& what) const;

 private:
  struct Register {
    u32 slot = NONE, bits = 0;
  };
  const Statement* statement = nullptr;
  size_t position = 0;
  vector<string_view> modifiers;
  vector<std::unordered_map<string_view, Register>> assigned;  // For each scope.
  std::map<std::pair<u64, u32>, u32> literals;
  std::map<std::pair<Preset::Kind, u32>, u32> presets;
  u32 sink;

  void dispatch();
  u32 allocate(u32 slots);
  u32 literal(u64 value, u32 slots);
  u32 preset(Preset::Kind kind, u32 value);
  u64 number(const Operand& operand, Type type) const;
  Register find_register(string_view name);
  u32 named_value(const Operand& operand);
  u32 negation(u32 slot);
  u32 find_label(string_view name) const;
};

// The instruction families. Each gives false if the mnemonic, or its type, is another family's.
bool decode_control(Decoder&);
bool decode_move(Decoder&);
bool decode_float(Decoder&);
bool decode_integer(Decoder&);
bool decode_convert(Decoder&);
bool decode_warp(Decoder&);
bool decode_memory(Decoder&);
bool decode_barrier(Decoder&);
bool decode_mbarrier(Decoder&);
bool decode_copy(Decoder&);
bool decode_launch_control(Decoder&);
bool decode_tensor_map(Decoder&);
bool decode_warp_mma(Decoder&);
bool decode_wgmma(Decoder&);
bool decode_tensor_memory(Decoder&);
// Forms whose mnemonic belongs to one of the families above.
void decode_bulk_copy(Decoder&, bool reduces);
void decode_cluster_copy(Decoder&, bool reduces);
void decode_async_store(Decoder&);
void decode_tensor_map_fence(Decoder&);
void decode_tensor_mma(Decoder&);
void decode_tensor_commit(Decoder&);

void find_fusions(Program& program);
// The kernel of the FMA that can take an addition's place.
void (*fused_kernel(const Inst& add, bool negates_product, bool negates_addend))();

enum CopyAddress { SharedSide, GlobalSide, BarrierSide };  // The order of a copy's addresses in its Inst.
enum UnsupportedArg { Reason };                            // An index into Program::unsupported.

void run_exit(Warp&, const Inst&, u32);
void run_unsupported(Warp&, const Inst&, u32);
void run_negation(Warp&, const Inst&, u32);
void run_fence(Warp&, const Inst&, u32);
