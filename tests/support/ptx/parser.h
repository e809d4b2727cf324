// Decodes the PTX of a module that has one kernel, with one parameter and no calls.

static std::vector<std::string> split(const std::string& text, const char* separators) {
  std::vector<std::string> words;
  for (size_t end = 0, start; (start = text.find_first_not_of(separators, end)) != text.npos;) {
    end = text.find_first_of(separators, start);
    words.push_back(text.substr(start, end - start));
  }
  return words;
}

static Opcode opcode_of(const std::string& word) {
  const auto parts = split(word, ".");
  Opcode op = {parts[0]};
  for (size_t n = 1; n < parts.size(); ++n) {
    const std::string& part = parts[n];
    const bool is_type = part == "pred" || (strchr("bsuf", part[0]) && part.find_first_not_of("123468", 1) == part.npos);
    (is_type ? op.types : op.modifiers).push_back(part);
  }
  return op;
}

class Parser {
 public:
  Program parse(std::string text) {
    for (size_t at = 0; (at = text.find("//", at)) != text.npos;) {
      const size_t length = text.find('\n', at) - at;
      text.replace(at, length, length, ' ');
    }
    const size_t entry = text.find(".entry"), body = text.find('{', entry);
    if (body == text.npos || text.find(".func") != text.npos) throw Trap{INVALID_PTX, "not one kernel without calls"};
    const auto signature = split(text.substr(entry, text.find(')', entry) - entry), " \t\n([]");
    program.name = signature[1];
    program.parameter_bytes = atoi(signature.back().c_str());
    if (!program.parameter_bytes) throw Trap{INVALID_PTX, "a parameter that is not a struct"};
    registers[signature[signature.size() - 2]] = PARAMETERS;
    for (const auto& statement : split(text.substr(body), ";")) add(statement);
    for (auto& [index, label] : branches) {
      for (const auto& target : tables.count(label) ? tables[label] : std::vector{label})
        program.instructions[index].targets.push_back(labels.at(target));
    }
    return program;
  }

 private:
  Program program;
  std::map<std::string, int> labels, registers = {
      {"%tid.x", THREAD}, {"%ctaid.x", BLOCK}, {"%ntid.x", BLOCK_SIZE}, {"%laneid", LANE}, {"_", DISCARDED}};
  std::map<std::string, std::vector<std::string>> tables;
  std::vector<std::pair<int, std::string>> branches;

  void declare(const std::string& name) {
    const size_t bracket = name.find('<');
    if (bracket == name.npos) registers[name] = program.registers++;
    else for (int n = atoi(&name[bracket + 1]); n--;) declare(name.substr(0, bracket) + std::to_string(n));
  }

  int operand(const std::string& word) {
    if (registers.count(word)) return registers[word];
    if (!isdigit(word[0]) && word[0] != '-') throw Trap{INVALID_PTX, "the unknown operand " + word};
    const bool is_float = word.starts_with("0f") || word.starts_with("0d");
    program.constants.push_back({program.registers, strtoull(&word[2 * is_float], nullptr, is_float ? 16 : 0)});
    return registers[word] = program.registers++;
  }

  void add(const std::string& statement) {
    auto words = split(statement, " \t\n,{}[]|");
    std::string label;
    for (; !words.empty() && words[0].back() == ':'; words.erase(words.begin()))
      labels[label = words[0].substr(0, words[0].size() - 1)] = program.instructions.size();
    if (words.empty() || words[0] == ".pragma") return;
    if (words[0] == ".branchtargets") {
      tables[label].assign(words.begin() + 1, words.end());
    } else if (words[0] == ".reg") {
      for (size_t n = 2; n < words.size(); ++n) declare(words[n]);
    } else if (words[0] == ".local") {
      registers[words[words.size() - 2]] = STACK;
      program.stack_bytes = (atoi(words.back().c_str()) + 15) / 16 * 16;
    } else {
      program.instructions.push_back(instruction(words, statement.substr(statement.find(words[0]))));
    }
  }

  Instruction instruction(std::vector<std::string> words, const std::string& text) {
    Instruction it = {.text = text};
    if (words[0][0] == '@') {
      it.runs_if = words[0][1] != '!';
      it.guard = operand(words[0].substr(2 - it.runs_if));
      words.erase(words.begin());
    }
    Opcode op = opcode_of(words[0]);
    if (op.is("ret") || op.is("exit")) return it.kind = it.EXIT, it;
    if (op.is("bra") || op.is("brx")) {
      it.kind = it.BRANCH;
      branches.push_back({program.instructions.size(), words.back()});
      words.pop_back();
    }
    for (size_t n = 1; n < words.size(); ++n) {
      const size_t plus = words[n].find('+');
      if (plus != text.npos) it.offset = atoll(&words[n][plus + 1]);
      it.operands[it.count++] = operand(words[n].substr(0, plus));
    }
    if (it.kind == it.BRANCH) return it;
    if (op.take("sync")) {
      it.kind = it.COLLECTIVE;
      it.run = collective(op);
    } else if (op.is("mov") && it.count > 2) {
      it.offset = atoi(&op.types[0][1]);
      it.run = packing(text.find(',') < text.find('{'));
    } else if (!op.is("setp") || it.count == 3) {
      it.run = plain(op);
    }
    if (!it.run || !op.modifiers.empty()) throw Trap{INVALID_PTX, "an instruction that instructions.h lacks: " + text};
    return it;
  }
};
