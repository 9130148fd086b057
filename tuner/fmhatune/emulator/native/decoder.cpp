// Turns a module's statements into instructions, and gives each register, literal and special register a slot.
#include "decoder.h"

const vector<string_view> SPECIAL_REGISTERS = {
    "%tid.x",
    "%tid.y",
    "%tid.z",
    "%ntid.x",
    "%ntid.y",
    "%ntid.z",
    "%ctaid.x",
    "%ctaid.y",
    "%ctaid.z",
    "%nctaid.x",
    "%nctaid.y",
    "%nctaid.z",
    "%cluster_ctaid.x",
    "%cluster_ctaid.y",
    "%cluster_ctaid.z",
    "%cluster_nctaid.x",
    "%cluster_nctaid.y",
    "%cluster_nctaid.z",
    "%clusterid.x",
    "%clusterid.y",
    "%clusterid.z",
    "%nclusterid.x",
    "%nclusterid.y",
    "%nclusterid.z",
    "%laneid",
    "%warpid",
    "%cluster_ctarank",
    "%cluster_nctarank",
    "%dynamic_smem_size",
    "%lanemask_eq",
    "%lanemask_lt",
    "%lanemask_le",
    "%lanemask_gt",
    "%lanemask_ge",
};

namespace {

constexpr u32 MOST_SLOTS = 1 << 18;

constexpr std::pair<string_view, Type> TYPES[] = {
    {"b32", B32},
    {"f32", F32},
    {"s32", {Type::Signed, 32}},
    {"u32", {Type::Unsigned, 32}},
    {"b64", B64},
    {"f64", {Type::Float, 64}},
    {"s64", {Type::Signed, 64}},
    {"u64", {Type::Unsigned, 64}},
    {"b16", B16},
    {"f16", {Type::Half, 16}},
    {"s16", {Type::Signed, 16}},
    {"u16", {Type::Unsigned, 16}},
    {"b8", {Type::Untyped, 8}},
    {"s8", {Type::Signed, 8}},
    {"u8", {Type::Unsigned, 8}},
    {"pred", PRED},
    {"b128", B128},
    {"bf16", {Type::BFloat, 16}},
    {"f32x2", {Type::Float, 64, 2}},
    {"f16x2", {Type::Half, 32, 2}},
    {"bf16x2", {Type::BFloat, 32, 2}},
};

const Type* type_named(string_view name) {
  for (const auto& [known, type] : TYPES)
    if (known == name) return &type;
  return nullptr;
}

}  // namespace

Decoder::Decoder(Program& program) : program(program), assigned(program.module.scopes.size()), sink(allocate(4)) {}

void Decoder::require(bool condition, const char* what) const {
  if (!condition) throw Unsupported{what};
}

void Decoder::malformed(const string& what) const { throw Malformed{cat("PTX line ", statement->line, ": ", what)}; }

bool Decoder::take(string_view modifier) {
  auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end()) return false;
  modifiers.erase(found);
  return true;
}

int Decoder::pick(std::initializer_list<string_view> choices) {
  for (const string_view& choice : choices)
    if (take(choice)) return &choice - choices.begin();
  return -1;
}

void Decoder::need(string_view modifier) {
  if (!take(modifier)) throw Unsupported{cat("a form without .", modifier)};
}

string_view Decoder::take_prefixed(string_view prefix) {
  for (string_view modifier : modifiers) {
    if (modifier.starts_with(prefix) && modifier != prefix) {
      take(modifier);
      return modifier.substr(prefix.size());
    }
  }
  return {};
}

Type Decoder::type() {
  for (string_view modifier : modifiers) {
    if (const Type* found = type_named(modifier)) {
      take(modifier);
      return *found;
    }
  }
  throw Unsupported{"this type"};
}

Type Decoder::last_type() const {
  for (auto modifier = modifiers.rbegin(); modifier != modifiers.rend(); ++modifier)
    if (const Type* found = type_named(*modifier)) return *found;
  return B32;
}

Space Decoder::space() {
  constexpr std::pair<string_view, Space> SPACES[] = {{"global", Space::Global},           {"shared", Space::Shared},
                                                      {"shared::cta", Space::Shared},      {"local", Space::Local},
                                                      {"shared::cluster", Space::Cluster}, {"param", Space::Param},
                                                      {"param::entry", Space::Param}};
  for (string_view modifier : modifiers) {
    for (auto [name, space] : SPACES) {
      if (name == modifier) {
        take(name);
        return space;
      }
    }
  }
  return Space::Generic;
}

u32 Decoder::cta_group() { return pick({"cta_group::1", "cta_group::2"}) + 1; }

const Operand& Decoder::peek() const {
  if (!operands_left()) malformed(cat(statement->opcode, " has too few operands"));
  return statement->operands[position];
}

const Operand& Decoder::operand() {
  const Operand& next = peek();
  position++;
  return next;
}

u32 Decoder::allocate(u32 slots) {
  if (program.slots > MOST_SLOTS) throw Malformed{"the PTX uses too many registers"};
  u32 first = program.slots;
  program.slots += slots;
  return first;
}

u32 Decoder::literal(u64 value, u32 slots) {
  auto [found, fresh] = literals.try_emplace({slots == 1 ? u32(value) : value, slots});
  if (fresh) {
    found->second = allocate(slots);
    for (u32 n = 0; n < slots; n++)
      program.presets.push_back({Preset::Literal, found->second + n, n < 2 ? u32(value >> 32 * n) : 0});
  }
  return found->second;
}

// The slots of a shared address or a special register: two, so that it can be read as 64 bits.
u32 Decoder::preset(Preset::Kind kind, u32 value) {
  auto [found, fresh] = presets.try_emplace({kind, value});
  if (fresh) {
    found->second = allocate(2);
    program.presets.push_back({kind, found->second, value});
    program.presets.push_back({Preset::Literal, found->second + 1, 0});
  }
  return found->second;
}

// The bits of a literal, as an operand of this type.
u64 Decoder::number(const Operand& operand, Type type) const {
  string_view text = operand.text;
  char prefix = text.size() > 2 && text[0] == '0' ? text[1] | 32 : 0;
  bool hex_float = prefix == 'f' || prefix == 'd';
  bool decimal = text.find('.') != text.npos;
  if (!hex_float && !decimal && (type.integer() || type == PRED)) {
    u64 value = parse_integer(text, statement->line);
    value = (operand.negated ? -value : value) + operand.offset;
    return type == PRED ? value != 0 : value;
  }
  require(type.count == 1 && (type.bits == 32 || type.bits == 64) && !operand.offset, "this literal");
  u64 bits = hex_float ? parse_integer(cat("0x", text.substr(2)), statement->line) : 0;
  if (hex_float && type.bits == (prefix == 'f' ? 32u : 64u)) return bits ^ u64(operand.negated) << (type.bits - 1);
  require(hex_float || text.find_first_not_of("0123456789.") == text.npos, "this literal");
  double value = prefix == 'f'   ? bit_cast<float>(u32(bits))
                 : prefix == 'd' ? bit_cast<double>(bits)
                                 : atof(string(text).c_str());
  if (operand.negated) value = -value;
  return type.bits == 32 ? bit_cast<u32>(float(value)) : bit_cast<u64>(value);
}

// A register gets its slots when it is first used, so those that are only declared cost nothing.
Decoder::Register Decoder::find_register(string_view name) {
  for (u32 scope = statement->scope; scope != NONE; scope = program.module.scopes[scope].parent) {
    if (auto known = assigned[scope].find(name); known != assigned[scope].end()) return known->second;
    const auto& declared = program.module.scopes[scope].registers;
    for (size_t stem = name.size(); stem && name.size() - stem < 9; stem--) {
      if (auto found = declared.find(name.substr(0, stem)); found != declared.end()) {
        auto [bits, count] = found->second;
        bool is_whole_name = stem == name.size();
        u32 index = atoi(string(name.substr(stem)).c_str());
        bool matches = count == NONE ? is_whole_name : !is_whole_name && index < count;
        if (matches) {
          Register fresh{allocate((bits + 31) / 32), bits};
          assigned[scope][name] = fresh;
          return fresh;
        }
      }
      if (name[stem - 1] < '0' || name[stem - 1] > '9') break;
    }
  }
  return {};
}

u32 Decoder::named_value(const Operand& operand) {
  if (auto found = program.module.variables.find(operand.text); found != program.module.variables.end()) {
    const Variable& variable = found->second;
    if (variable.space != Space::Shared) return literal(u64(variable.offset) + operand.offset, 2);
    u32 start = variable.dynamic ? program.dynamic_start : SHARED_START + variable.offset;
    return preset(Preset::SharedAddress, start + u32(operand.offset));
  }
  if (operand.text == "WARP_SZ") return literal(WARP, 2);
  auto special = std::find(SPECIAL_REGISTERS.begin(), SPECIAL_REGISTERS.end(), operand.text);
  if (special == SPECIAL_REGISTERS.end()) throw Unsupported{cat("the name ", operand.text)};
  return preset(Preset::SpecialRegister, special - SPECIAL_REGISTERS.begin());
}

// `!p` as a source becomes an instruction of its own, just before this one.
u32 Decoder::negation(u32 slot) {
  Inst before;
  before.run = run_negation;
  before.in = {slot};
  before.out = {allocate(1)};
  program.code.push_back(before);
  return before.out[0];
}

u32 Decoder::source(const Operand& from, Type type) {
  require(from.kind == Operand::Name || from.kind == Operand::Number, "this kind of operand");
  u32 slot;
  if (from.kind == Operand::Number) {
    slot = literal(number(from, type), type.slots());
  } else if (Register found = find_register(from.text); found.slot != NONE) {
    if (found.bits < type.bits || (found.bits == 1) != (type == PRED)) malformed(cat(from.text, " has the wrong type"));
    require(!from.offset && (!from.negated || type == PRED), "an expression as an operand");
    slot = found.slot;
    if (from.negated) slot = negation(slot);
    for (u32 n = 0; n < type.slots(); n++) inst.reads.push_back(slot + n);
  } else {
    require(type.slots() <= 2 && !from.negated);
    slot = named_value(from);
  }
  inst.in.push_back(slot);
  return slot;
}

u32 Decoder::dest(const Operand& to, Type type) {
  require(to.kind == Operand::Name || to.kind == Operand::Number, "this kind of destination");
  Register found = to.text == "_" ? Register{sink, type.bits} : find_register(to.text);
  if (found.slot == NONE || to.negated || to.offset) malformed(cat(to.text, " is not a declared register"));
  if (found.bits < type.bits || (found.bits == 1) != (type == PRED)) malformed(cat(to.text, " has the wrong type"));
  for (u32 n = 0; n < type.slots(); n++) inst.writes.push_back(found.slot + n);
  inst.out.push_back(found.slot);
  return found.slot;
}

u32 Decoder::sources(Type type) {
  const Operand& list = operand();
  if (list.kind != Operand::List) {
    source(list, type);
    return 1;
  }
  for (const Operand& item : list.items) source(item, type);
  return list.items.size();
}

u32 Decoder::dests(Type type) {
  const Operand& list = operand();
  if (list.kind != Operand::List) {
    dest(list, type);
    return 1;
  }
  for (const Operand& item : list.items) dest(item, type);
  return list.items.size();
}

u32 Decoder::slots_of(const Operand& operand) {
  return operand.kind == Operand::Name ? (find_register(operand.text).bits + 31) / 32 : 0;
}

i64 Decoder::immediate() {
  require(peek().kind == Operand::Number, "a register where a literal is usual");
  return number(operand(), B64);
}

AddressOperand Decoder::address(const Operand& base) {
  if (base.kind == Operand::Number) return {literal(number(base, B64), 2), true, 0};
  require(base.kind == Operand::Name && !base.negated, "this kind of address");
  Register found = find_register(base.text);
  if (found.slot == NONE) return {named_value(base), true, 0};
  inst.reads.push_back(found.slot);
  return {found.slot, found.bits > 32, base.offset};
}

AddressOperand Decoder::address() {
  const Operand& brackets = operand();
  require(brackets.kind == Operand::Address && brackets.items.size() == 1, "this kind of address");
  return address(brackets.items[0]);
}

u32 Decoder::label() { return find_label(operand().text); }

vector<u32> Decoder::label_table() {
  string_view name = operand().text;
  auto found = program.module.label_tables.find(name);
  if (found == program.module.label_tables.end()) malformed(cat("there is no .branchtargets named ", name));
  vector<u32> targets;
  for (const string& label : found->second) targets.push_back(find_label(label));
  return targets;
}

u32 Decoder::find_label(string_view name) const {
  for (u32 scope = statement->scope; scope != NONE; scope = program.module.scopes[scope].parent) {
    const auto& labels = program.module.scopes[scope].labels;
    if (auto found = labels.find(name); found != labels.end()) return found->second;
  }
  malformed(cat("there is no label ", name));
}

void Decoder::member_mask() {
  inst.converges = true;
  inst.members = source(B32);
}

void Decoder::aligned() {
  need("sync");
  need("aligned");
  inst.converges = true;
}

void Decoder::dispatch() {
  for (auto family : {decode_move, decode_float, decode_integer, decode_convert, decode_control, decode_warp,
                      decode_memory, decode_barrier, decode_mbarrier, decode_copy, decode_launch_control,
                      decode_tensor_map, decode_warp_mma, decode_wgmma, decode_tensor_memory}) {
    if (!family(*this)) continue;
    if (!modifiers.empty()) throw Unsupported{cat("the modifier .", modifiers[0])};
    return require(!operands_left(), "this number of operands");
  }
  throw Unsupported{"this instruction"};
}

void Decoder::decode(const Statement& next) {
  statement = &next;
  position = 0;
  modifiers.clear();
  mnemonic = next.opcode.substr(0, next.opcode.find('.'));
  string_view rest = next.opcode.substr(mnemonic.size());
  while (!rest.empty()) {
    rest.remove_prefix(1);
    modifiers.push_back(rest.substr(0, rest.find('.')));
    rest.remove_prefix(modifiers.back().size());
  }
  inst = {};
  try {
    dispatch();
  } catch (const Unsupported& reason) {
    inst = {};
    inst.run = run_unsupported;
    inst.arg[Reason] = program.unsupported.size();
    program.unsupported.emplace_back(program.code.size(), reason.message);
  }
  if (!next.guard.text.empty()) {
    Register guard = find_register(next.guard.text);
    if (guard.bits != 1) malformed(cat(next.guard.text, " is not a declared predicate"));
    inst.guard = guard.slot;
    inst.guard_negated = next.guard.negated;
  }
  inst.opcode = next.opcode;
  inst.line = next.line;
  inst.source_file = next.source_file;
  inst.source_line = next.source_line;
  program.code.push_back(std::move(inst));
}

Program decode(string_view text) {
  Program program;
  program.module = parse(text);
  const Module& module = program.module;
  u32 alignment = module.dynamic_alignment;
  program.dynamic_start = (SHARED_START + module.shared_bytes + alignment - 1) / alignment * alignment;
  program.code.reserve(module.statements.size() + 1);
  Decoder decoder(program);
  vector<u32> starts;
  for (const Statement& statement : module.statements) {
    starts.push_back(program.code.size());
    decoder.decode(statement);
  }
  starts.push_back(program.code.size());
  Inst& end = program.code.emplace_back();
  end.run = run_exit;
  end.yields = true;
  end.opcode = "exit";
  for (Inst& inst : program.code)
    for (u32& target : inst.targets) target = starts[target];
  find_fusions(program);
  return program;
}

string Program::where(const Inst& inst) const {
  // The opcode's first few parts say what an instruction is; the rest is in the file.
  size_t end = inst.opcode.find('.');
  u32 modifiers = inst.opcode.starts_with("cp.") ? 3 : 1;
  for (u32 n = 0; n < modifiers && end != string_view::npos; n++) end = inst.opcode.find('.', end + 1);
  string text = cat("`", inst.opcode.substr(0, end), "` at PTX line ", inst.line);
  auto file = module.files.find(inst.source_file);
  if (file == module.files.end() || !inst.source_line) return text;
  return cat(text, " (", file->second.substr(file->second.rfind('/') + 1), ":", inst.source_line, ")");
}
