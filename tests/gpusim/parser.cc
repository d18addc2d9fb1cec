// Reads PTX as nvcc lays it out: one statement on each line.

#include "tests/gpusim/parser.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <unordered_map>

#include "tests/gpusim/fault.h"
#include "tests/gpusim/instruction_set.h"

namespace gpusim {
namespace {

using Words = std::vector<std::string_view>;

const InstructionSet& ExactList() {
  static const auto* const kSet = [] {
    auto* const set = new InstructionSet;
    AddIntegerInstructions(*set);
    AddFloatInstructions(*set);
    AddMemoryInstructions(*set);
    AddControlInstructions(*set);
    return set;
  }();
  return *kSet;
}

[[noreturn]] void Refuse(std::string_view what) {
  throw Fault(cudaErrorInvalidPtx, "'" + std::string(what) + "' is not on the exact list");
}

// Punctuation only separates: the opcode says what each word is.
Words Split(std::string_view line) {
  constexpr std::string_view kSeparators = " \t\r,;|[]{}()<>";
  Words words;
  for (size_t begin = 0; (begin = line.find_first_not_of(kSeparators, begin)) != line.npos;) {
    words.push_back(line.substr(begin, line.find_first_of(kSeparators, begin) - begin));
    begin += words.back().size();
  }
  return words;
}

// An integer, or the bits of a float.
uint64_t Number(std::string_view word) {
  if (word.starts_with('-')) return 0 - Number(word.substr(1));
  const bool hex = word.starts_with("0f") || word.starts_with("0x");
  const char* const end = word.data() + word.size();
  uint64_t value = 0;
  const auto parsed = std::from_chars(word.data() + (hex ? 2 : 0), end, value, hex ? 16 : 10);
  if (parsed.ec != std::errc() || parsed.ptr != end) Refuse(word);
  return value;
}

// As in ".param .align 8 .b8 name[24]" and ".param .u64 name".
struct Variable {
  explicit Variable(const Words& words) {
    const bool aligned = words.at(1) == ".align";
    const size_t type = aligned ? 3 : 1;
    const size_t element = Number(words.at(type).substr(2)) / 8;
    name = words.at(type + 1);
    alignment = aligned ? Number(words[2]) : element;
    size = element * (words.size() > type + 2 ? Number(words[type + 2]) : 1);
  }

  std::string_view name;
  size_t alignment;
  size_t size;
};

// The module's shared variables, by name. The dynamic ones have no size.
using ModuleVariables = std::unordered_map<std::string_view, std::optional<size_t>>;

class KernelParser {
 public:
  KernelParser(std::string_view name, const ModuleVariables& module) : module_(module) {
    kernel_.name = name;
  }

  const std::string& name() const { return kernel_.name; }

  void Take(std::string_view line, const Words& words) {
    if (words[0].starts_with('.')) return Declare(words);
    if (words[0].ends_with(':')) {
      labels_[words[0].substr(0, words[0].size() - 1)] = std::ssize(kernel_.instructions);
      return;
    }
    kernel_.instructions.push_back(Decode(line.substr(line.find_first_not_of(" \t")), words));
  }

  Kernel Finish() && {
    for (const auto& [index, label] : branches_) {
      if (!labels_.contains(label)) Refuse(label);
      kernel_.instructions[index].offset = labels_[label];
    }
    kernel_.instructions.push_back({.flow = Flow::kExit});
    return std::move(kernel_);
  }

 private:
  void Declare(const Words& words) {
    if (words[0] == ".reg" && words.size() == 4) {
      register_kinds_[words[2]] = words[1].ends_with("64");
    } else if (words[0] == ".param") {
      const Variable variable(words);
      const size_t offset = (kernel_.parameter_bytes + variable.alignment - 1) /
                            variable.alignment * variable.alignment;
      kernel_.parameters.push_back({offset, variable.size});
      kernel_.parameter_bytes = offset + variable.size;
      operands_[variable.name] = Constant(offset);
    } else if (words[0] == ".shared") {
      const Variable variable(words);
      operands_[variable.name] = Shared(variable.size);
    } else if (words[0] == ".maxntid") {
      kernel_.most_threads = Number(words.at(1)) * Number(words.at(2)) * Number(words.at(3));
    } else if (words[0] != ".minnctapersm" && words[0] != ".pragma") {
      Refuse(words[0]);
    }
  }

  Instruction Decode(std::string_view line, const Words& words) {
    Instruction instruction = {.guarded = words[0].starts_with('@'), .text = line};
    auto word = words.begin();
    if (instruction.guarded) {
      instruction.guard_negated = word->starts_with("@!");
      instruction.guard = Find(word++->substr(instruction.guard_negated ? 2 : 1));
    }
    std::string opcode(*word++);
    if (opcode.starts_with("mov.") && line.find('{') != line.npos) {
      opcode.replace(0, 3, line.find('{') < line.find(',') ? "unpack" : "pack");
    }
    const auto found = ExactList().find(opcode);
    if (found == ExactList().end()) Refuse(opcode);
    instruction.run = found->second.run;
    instruction.flow = found->second.flow;
    if (instruction.flow == Flow::kBranch)
      branches_.emplace_back(kernel_.instructions.size(), *word++);
    // A shuffle may leave out its second result, which then goes nowhere.
    const bool drops_result = opcode.starts_with("shfl.") && line.find('|') == line.npos;
    if (words.end() - word + (drops_result ? 1 : 0) != found->second.operands) Refuse(line);
    if (instruction.guarded && instruction.flow > Flow::kExit) Refuse(line);
    for (; word != words.end(); ++word) {
      const size_t plus = word->find('+');
      if (plus != word->npos)
        instruction.offset = static_cast<int64_t>(Number(word->substr(plus + 1)));
      instruction.operands[instruction.operand_count++] = Find(word->substr(0, plus));
      if (drops_result && instruction.operand_count == 1)
        instruction.operands[instruction.operand_count++] = NewOperand(false);
    }
    return instruction;
  }

  Operand Find(std::string_view word) {
    const auto known = operands_.find(word);
    return known != operands_.end() ? known->second : operands_[word] = Introduce(word);
  }

  Operand Introduce(std::string_view word) {
    if (const auto variable = module_.find(word); variable != module_.end()) {
      return variable->second ? Shared(*variable->second) : Constant(0);
    }
    if (!word.starts_with('%')) return Constant(Number(word));
    const auto kind = register_kinds_.find(word.substr(0, word.find_first_of("0123456789")));
    if (kind != register_kinds_.end()) return NewOperand(kind->second);
    const size_t special = std::find(kSpecialRegisters.begin(), kSpecialRegisters.end(),
                                     word.substr(0, word.find('.'))) -
                           kSpecialRegisters.begin();
    if (special == kSpecialRegisters.size() || word.back() < 'x') Refuse(word);
    return {static_cast<uint32_t>(3 * special + (word.back() - 'x'))};
  }

  Operand NewOperand(bool wide) {
    const Operand operand = {kernel_.planes, wide};
    kernel_.planes += wide ? 2 : 1;
    return operand;
  }

  Operand Constant(uint64_t bits) {
    kernel_.constants.push_back({kernel_.planes, bits});
    return NewOperand(true);
  }

  Operand Shared(size_t size) {
    kernel_.shared_sizes.push_back(size);
    return Constant(kernel_.shared_sizes.size() * kSharedSpacing);
  }

  const ModuleVariables& module_;
  Kernel kernel_;
  std::unordered_map<std::string_view, bool> register_kinds_;  // By prefix: whether they are wide.
  std::unordered_map<std::string_view, Operand> operands_;
  std::unordered_map<std::string_view, int64_t> labels_;
  std::vector<std::pair<size_t, std::string_view>> branches_;
};

// Returns the name of the kernel that a line outside any kernel opens, if it opens one.
std::optional<std::string_view> TakeModuleLine(Words words, ModuleVariables& variables) {
  const bool is_extern = words[0] == ".extern";
  if (is_extern || words[0] == ".visible" || words[0] == ".weak") words.erase(words.begin());
  if (words.at(0) == ".entry") return words.at(1);
  if (words[0] == ".shared") {
    const Variable variable(words);
    variables[variable.name] = is_extern ? std::nullopt : std::optional(variable.size);
  } else if (words[0] != ".version" && words[0] != ".target" && words[0] != ".address_size") {
    Refuse(words[0]);
  }
  return std::nullopt;
}

}  // namespace

std::vector<Kernel> ParsePtx(std::string_view ptx) {
  std::vector<Kernel> kernels;
  ModuleVariables variables;
  std::optional<KernelParser> kernel;
  int depth = 0;  // Inline assembly may open a scope within a kernel's.
  for (size_t begin = 0, end = 0; begin < ptx.size(); begin = end + 1) {
    end = std::min(ptx.find('\n', begin), ptx.size());
    std::string_view line = ptx.substr(begin, end - begin);
    line = line.substr(0, line.find("//"));
    const Words words = Split(line);
    try {
      depth += static_cast<int>(std::ranges::count(line, '{') - std::ranges::count(line, '}'));
      if (kernel && line == "}" && depth == 0) {
        kernels.push_back(std::move(*kernel).Finish());
        kernel.reset();
      } else if (words.empty()) {
        continue;
      } else if (kernel) {
        kernel->Take(line, words);
      } else if (const auto name = TakeModuleLine(words, variables)) {
        kernel.emplace(*name, variables);
      }
    } catch (const Fault& fault) {
      throw Fault(fault.code, fault.what() + (kernel ? ", in " + kernel->name() : ""));
    }
  }
  return kernels;
}

}  // namespace gpusim
