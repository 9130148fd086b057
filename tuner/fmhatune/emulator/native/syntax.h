// PTX text as statements, with no meaning attached to any opcode.
#pragma once

#include "base.h"

struct Operand {
  enum Kind { Name, Number, List, Address, Pair } kind = Name;
  string_view text;       // A name or a literal.
  bool negated = false;   // `!name` or `-literal`.
  i64 offset = 0;         // `name + offset`.
  vector<Operand> items;  // Of `{a, b}`, `[a, b]` or `a|b`.
};

struct Statement {
  string_view opcode;
  Operand guard;  // Its text is empty if there is none.
  vector<Operand> operands;
  u32 scope, line, source_file, source_line;
};

enum class Space { Generic, Global, Shared, Cluster, Param, Local };

struct Variable {
  Space space;
  u32 offset, size;
  bool dynamic;
};

struct Scope {
  struct Registers {
    u32 bits;
    u32 count;  // Of `name<count>`, or NONE for a single register.
  };
  u32 parent;
  std::unordered_map<string_view, Registers> registers;
  std::unordered_map<string_view, u32> labels;  // To statement numbers.
};

// A module with one entry. Its views point into the text that was parsed.
struct Module {
  vector<Statement> statements;
  vector<Scope> scopes;
  std::unordered_map<string_view, Variable> variables;
  vector<Variable> params;
  std::map<string_view, vector<string>> label_tables;  // The lists of .branchtargets.
  std::map<u32, string_view> files;
  std::map<string_view, vector<u32>> directives;  // Such as .reqntid, with their numbers.
  u32 param_bytes = 0;
  u32 shared_bytes = 0;
  u32 local_bytes = 0;
  u32 dynamic_alignment = 16;
};

Module parse(string_view text);
u64 parse_integer(string_view text, u32 line);
