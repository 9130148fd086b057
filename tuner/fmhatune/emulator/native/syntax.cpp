// The lexer and the parser of PTX.
#include "syntax.h"

#include <charconv>

namespace {

constexpr u32 MOST_VARIABLE_BYTES = 1 << 20;
constexpr u32 DEEPEST_OPERAND = 4;
constexpr u32 DEEPEST_SCOPE = 64;
constexpr u32 MOST_BRANCH_TARGETS = 1 << 16;

[[noreturn]] void syntax_error(u32 line, const string& what) { throw Malformed{cat("PTX line ", line, ": ", what)}; }

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool in_word(char c) {
  return is_digit(c) || ((c | 32) >= 'a' && (c | 32) <= 'z') || c == '_' || c == '$' || c == '%' || c == '.';
}

class Lexer {
 public:
  string_view token;  // Empty at the end of the text.
  u32 line = 1;

  explicit Lexer(string_view text) : rest(text) { next(); }

  string_view next() {
    string_view taken = token;
    skip_blanks();
    size_t size = 0;
    if (rest.starts_with('"')) {
      size = rest.find_first_of("\"\n", 1) + 1;
      if (!size || rest[size - 1] != '"') syntax_error(line, "a string does not end");
    } else {
      while (size < rest.size())
        if (in_word(rest[size]))
          size++;
        else if (size && rest.substr(size, 2) == "::")
          size += 2;
        else
          break;
    }
    token = rest.substr(0, std::max<size_t>(size, 1));
    rest.remove_prefix(token.size());
    return taken;
  }

  bool take(string_view wanted) {
    if (token != wanted) return false;
    next();
    return true;
  }

  void expect(string_view wanted) {
    if (!take(wanted)) unexpected(cat("`", wanted, "`"));
  }

  string_view word() {
    if (token.empty() || !in_word(token[0])) unexpected("a name or a number");
    return next();
  }

  u32 number() {
    u64 value = parse_integer(token, line);
    if (value >= NONE) syntax_error(line, "a number is too large");
    next();
    return u32(value);
  }

  void skip_line() {
    u32 start = line;
    while (!token.empty() && line == start) next();
  }

  [[noreturn]] void unexpected(const string& wanted) {
    syntax_error(line,
                 cat("expected ", wanted, ", found ", token.empty() ? "the end" : cat("`", token.substr(0, 40), "`")));
  }

 private:
  string_view rest;

  void skip_blanks() {
    while (!rest.empty()) {
      size_t size = 1;
      if (rest.starts_with("//")) {
        size = std::min(rest.find('\n'), rest.size());
      } else if (rest.starts_with("/*")) {
        size = rest.find("*/", 2);
        if (size == rest.npos) syntax_error(line, "a comment does not end");
        size += 2;
      } else if (u8(rest[0]) > ' ') {
        return;
      }
      line += std::count(rest.begin(), rest.begin() + size, '\n');
      rest.remove_prefix(size);
    }
  }
};

// The width of a type such as .b32 or .f16x2, or 0 if the word is no type.
u32 declared_bits(string_view word) {
  if (word == ".pred") return 1;
  if (word == ".f16x2" || word == ".bf16x2") return 32;
  if (word == ".bf16") return 16;
  if (word.size() < 3 || string_view("busf").find(word[1]) == word.npos) return 0;
  for (u32 bits : {8, 16, 32, 64, 128})
    if (word.substr(2) == std::to_string(bits)) return bits;
  return 0;
}

class Parser {
 public:
  explicit Parser(string_view text) : in(text) {}

  Module module() {
    if (in.token != ".version") in.unexpected("`.version`");
    while (!in.token.empty()) top_level();
    if (out.scopes.empty()) throw Malformed{"the PTX has no .entry"};
    return std::move(out);
  }

 private:
  Lexer in;
  Module out;
  u32 source_file = 0, source_line = 0;

  void top_level() {
    if (in.token == ".version" || in.token == ".target") return in.skip_line();
    if (in.take(".visible") || in.take(".weak") || in.take(".extern")) return;
    if (in.take(".address_size")) return in.expect("64");
    if (in.take(".entry")) return entry();
    if (in.token == ".file") return file();
    if (in.take(".shared")) return declaration(Space::Shared, out.shared_bytes);
    // A use of one of these is reported as unsupported.
    for (string_view kind : {".func", ".global", ".const", ".section", ".pragma"})
      if (in.take(kind)) return skip_definition();
    in.unexpected("a directive");
  }

  void file() {
    u32 line = in.line;
    in.next();
    u32 number = in.number();
    if (!in.token.starts_with('"')) in.unexpected("a file's name");
    out.files[number] = in.token.substr(1, in.token.size() - 2);
    if (in.line == line) in.skip_line();
  }

  void skip_definition() {
    u32 depth = 0;
    while (true) {
      if (in.token.empty()) in.unexpected("`;` or `}`");
      string_view token = in.next();
      if (token == ";" && !depth) return;
      if (token == "{") depth++;
      if (token == "}" && depth) {
        depth--;
        if (!depth) break;
      }
    }
    in.take(";");
  }

  void declaration(Space space, u32& used) {
    variable(space, used);
    in.expect(";");
  }

  // Places a variable after the `used` bytes of its space, and adds its size to them.
  Variable variable(Space space, u32& used) {
    u64 alignment = 0;
    u64 size = 0;
    u64 count = 1;
    bool pointer = false, dynamic = false;
    while (in.token.starts_with('.')) {
      string_view word = in.next();
      if (word == ".align" || word.ends_with(".align")) {
        u32 value = in.number();
        if (!pointer && word == ".align") alignment = value;
      } else if (word.starts_with(".ptr")) {
        pointer = true;
      } else if (word == ".v2" || word == ".v4") {
        count = word[2] - '0';
      } else if (declared_bits(word) >= 8) {
        size = declared_bits(word) / 8;
      } else if (!pointer) {
        syntax_error(in.line, cat("a variable cannot be `", word, "`"));
      }
    }
    size *= count;
    alignment = std::max(alignment, size);
    string_view name = in.word();
    while (in.take("[")) {
      if (in.token == "]")
        dynamic = true;
      else
        size = std::min<u64>(size * in.number(), MOST_VARIABLE_BYTES + 1);
      in.expect("]");
    }
    if (!size || !std::has_single_bit(alignment) || (dynamic && space != Space::Shared))
      syntax_error(in.line, "a variable has no size, or an alignment that is no power of two");
    u64 offset = (used + alignment - 1) / alignment * alignment;
    if (offset + size > MOST_VARIABLE_BYTES || alignment > MOST_VARIABLE_BYTES)
      syntax_error(in.line, "a variable is too large");
    if (dynamic)
      out.dynamic_alignment = std::max<u32>(out.dynamic_alignment, alignment);
    else
      used = offset + size;
    Variable placed{space, u32(offset), u32(size), dynamic};
    out.variables[name] = placed;
    return placed;
  }

  void entry() {
    if (!out.scopes.empty()) syntax_error(in.line, "a second .entry; a launch holds one kernel");
    in.word();
    if (in.take("(") && !in.take(")")) {
      do {
        in.expect(".param");
        out.params.push_back(variable(Space::Param, out.param_bytes));
      } while (in.take(","));
      in.expect(")");
    }
    while (in.token.starts_with('.')) {
      if (in.take(".pragma")) {
        skip_definition();
        continue;
      }
      vector<u32>& numbers = out.directives[in.next()];
      if (in.token.empty() || !is_digit(in.token[0])) continue;
      do {
        numbers.push_back(in.number());
      } while (in.take(","));
    }
    in.expect("{");
    braced_scope(NONE, 0);
  }

  void braced_scope(u32 parent, u32 depth) {
    if (depth > DEEPEST_SCOPE) syntax_error(in.line, "braces nest too deeply");
    u32 scope = out.scopes.size();
    out.scopes.push_back({parent, {}, {}});
    while (!in.take("}"))
      if (in.take("{"))
        braced_scope(scope, depth + 1);
      else if (in.token == ".reg" || in.token.starts_with(".reg."))
        registers(scope);
      else if (in.take(".shared"))
        declaration(Space::Shared, out.shared_bytes);
      else if (in.take(".local"))
        declaration(Space::Local, out.local_bytes);
      else if (in.take(".pragma") || in.take(".param"))
        skip_definition();
      else if (in.token == ".loc")
        location();
      else if (!in.take(";"))
        statement(scope);
  }

  void location() {
    u32 line = in.line;
    in.next();
    source_file = in.number();
    source_line = in.number();
    if (in.line == line) in.skip_line();
  }

  void registers(u32 scope) {
    string_view type = in.next().substr(4);  // `.reg.b32` is one token.
    if (type.empty()) type = in.next();
    u32 bits = declared_bits(type);
    if (!bits) syntax_error(in.line, "a register needs a scalar type");
    do {
      string_view name = in.word();
      u32 count = NONE;
      if (in.take("<")) {
        count = in.number();
        in.expect(">");
      }
      out.scopes[scope].registers[name] = {bits, count};
    } while (in.take(","));
    in.expect(";");
  }

  // In a list of labels, `L<3>` stands for L0, L1 and L2.
  void label_table(string_view name) {
    if (out.label_tables.contains(name)) syntax_error(in.line, cat("the label ", name, " is defined twice"));
    vector<string>& labels = out.label_tables[name];
    do {
      string_view label = in.word();
      if (!in.take("<")) {
        labels.emplace_back(label);
        continue;
      }
      u32 count = in.number();
      if (labels.size() + count > MOST_BRANCH_TARGETS) syntax_error(in.line, "a list of labels is too long");
      for (u32 n = 0; n < count; n++) labels.push_back(cat(label, n));
      in.expect(">");
    } while (in.take(","));
    in.expect(";");
  }

  void statement(u32 scope) {
    Statement made{{}, {}, {}, scope, in.line, source_file, source_line};
    if (in.take("@")) {
      made.guard.negated = in.take("!");
      made.guard.text = in.word();
    }
    made.opcode = in.word();
    if (made.guard.text.empty() && in.take(":")) {
      if (in.take(".branchtargets")) return label_table(made.opcode);
      bool is_new = out.scopes[scope].labels.emplace(made.opcode, out.statements.size()).second;
      if (!is_new) syntax_error(made.line, cat("the label ", made.opcode, " is defined twice"));
      return;
    }
    if (in.token != ";") {
      do {
        made.operands.push_back(operand(0));
      } while (in.take(","));
    }
    in.expect(";");
    out.statements.push_back(std::move(made));
  }

  // Takes an opening bracket of any kind, and gives the one that closes it.
  string_view open_bracket() {
    if (in.take("{")) return "}";
    if (in.take("[")) return "]";
    if (in.take("(")) return ")";
    return {};
  }

  Operand operand(u32 depth) {
    if (depth > DEEPEST_OPERAND) syntax_error(in.line, "operands nest too deeply");
    Operand made;
    string_view close = open_bracket();
    if (!close.empty()) {
      made.kind = close == "]" ? Operand::Address : Operand::List;
      if (close == ")" && in.take(close)) return made;
      do {
        made.items.push_back(operand(depth + 1));
      } while (in.take(","));
      in.expect(close);
      return made;
    }
    made.negated = in.take("!") || in.take("-");
    made.text = in.word();
    made.kind = is_digit(made.text[0]) ? Operand::Number : Operand::Name;
    while (in.token == "+" || in.token == "-") {
      bool minus = in.next() == "-";
      minus ^= in.take("-");
      u64 term = parse_integer(in.word(), in.line);
      made.offset = i64(u64(made.offset) + (minus ? -term : term));
    }
    if (!in.take("|")) return made;
    return {Operand::Pair, {}, false, 0, {made, operand(depth + 1)}};
  }
};

}  // namespace

u64 parse_integer(string_view text, u32 line) {
  string_view digits = text;
  if (digits.ends_with('U')) digits.remove_suffix(1);
  int base = 10;
  if (digits.size() > 1 && digits[0] == '0') {
    base = (digits[1] | 32) == 'x' ? 16 : (digits[1] | 32) == 'b' ? 2 : 8;
    digits.remove_prefix(base == 8 ? 1 : 2);
  }
  u64 value = 0;
  auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
  if (error != std::errc() || end != digits.data() + digits.size())
    syntax_error(line, cat("`", text.substr(0, 40), "` is not an integer"));
  return value;
}

Module parse(string_view text) { return Parser(text).module(); }
