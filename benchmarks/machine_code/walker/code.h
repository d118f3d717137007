// A kernel's instructions, each of which is decoded when a walk first reaches it.
#pragma once

#include <fstream>

#include "accesses.h"
#include "floats.h"
#include "flow.h"

class Code {
 public:
  struct Instruction {
    Action action;
    Operand guard;
  };

  // The file has an instruction in each line.
  explicit Code(const std::string& path) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) lines_.push_back(line);
    instructions_.resize(lines_.size());
  }

  const Instruction& operator[](size_t index) {
    if (index >= lines_.size()) throw Stop("the walk has left the kernel");
    if (!instructions_[index].action) instructions_[index] = decode(lines_[index]);
    return instructions_[index];
  }

  std::string describe(size_t index) const {
    return hex(index * kInstructionBytes) + (index < lines_.size() ? " " + lines_[index] : "");
  }

 private:
  static Instruction decode(const std::string& line) {
    for (const auto family : {decode_integer, decode_float, decode_access, decode_flow}) {
      Syntax syntax(line);
      if (const Action action = family(syntax)) {
        syntax.expect_end();
        return {action, syntax.guard};
      }
    }
    throw Stop("unknown instruction");
  }

  std::vector<std::string> lines_;
  std::vector<Instruction> instructions_;
};
