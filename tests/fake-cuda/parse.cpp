// From the text of PTX to kernels. What it does not know, it refuses by name.
#include <map>
#include <sstream>

#include "ptx.h"

using Tokens = std::vector<std::string>;

static Tokens split(const std::string &text, const char *separators) {
    Tokens tokens;
    for (size_t at = 0; (at = text.find_first_not_of(separators, at)) != text.npos;) {
        const size_t end = text.find_first_of(separators, at);
        tokens.push_back(text.substr(at, end - at));
        at = end;
    }
    return tokens;
}

// Such as `.shared .align 4 .b8 name[64]`.
struct Variable {
    std::string name;
    u32 alignment, bytes;

    explicit Variable(const Tokens &tokens) {
        const bool is_aligned = tokens[1] == ".align";
        const size_t type = is_aligned ? 3 : 1;
        const u32 each = std::stoi(tokens[type].substr(2)) / 8;
        name = tokens[type + 1];
        alignment = is_aligned ? std::stoi(tokens[2]) : each;
        bytes = each * (tokens.size() > type + 2 ? std::stoi(tokens[type + 2]) : 1);
    }

    // Leaves a gap before a shared array, so that an index past another's end meets nothing that was written.
    u32 place(u32 &end, u32 gap = 0) const {
        const u32 start = (end + gap + alignment - 1) / alignment * alignment;
        return end = start + bytes, start;
    }
};

struct Parser {
    Kernel &kernel;
    const std::map<std::string, Variable> &common;
    std::map<std::string, Operand> operands;
    // Whether the registers that start so have 64 bits.
    std::map<std::string, bool> kinds;
    std::map<std::string, u32> symbols, labels;
    std::map<u32, std::string> branches;
    u32 line = 0;

    Operand fresh(bool is_wide, u64 value) {
        const Operand operand{(u32)kernel.registers.size(), is_wide};
        EACH_LANE(lane) {
            kernel.registers.push_back(value);
            if (is_wide) kernel.registers.push_back(value >> 32);
        }
        return operand;
    }

    u64 number(const std::string &text) {
        if (const auto shared = common.find(text); shared != common.end() && !symbols.count(text))
            symbols[text] = shared->second.place(kernel.shared_bytes, 16);
        if (symbols.count(text)) return symbols[text];
        if (!isdigit(text[0]) && text[0] != '-') throw Fault{"the double does not know the symbol " + text};
        return text[1] == 'f' || text[1] == 'd' ? std::stoull(text.substr(2), nullptr, 16) : std::stoull(text, nullptr, 0);
    }

    Operand operand(const std::string &text, bool is_wide) {
        const bool is_register = text[0] == '%' || kinds.count(text);
        const std::string key = is_register || !is_wide ? text : "wide " + text;
        if (operands.count(key)) return operands[key];
        if (!is_register) return operands[key] = fresh(is_wide, number(text));
        const auto kind = kinds.find(kinds.count(text) ? text : text.substr(0, text.find_first_of("0123456789")));
        if (kind == kinds.end()) throw Fault{"the double does not know the register " + text};
        // A NaN, until it is written.
        return operands[key] = fresh(kind->second, kind->first == "%p" ? 0 : ~0ull);
    }

    // Whether a number in this position has 64 bits.
    static bool is_wide(const Opcode &opcode, size_t position) {
        const bool is_count = (opcode.is("shl") || opcode.is("shr") || opcode.is("bfe")) && position > 1;
        if (is_count || ((opcode.is("bfi") || opcode.is("selp")) && position > 2)) return false;
        return opcode.words.back().find("64") == 1 || (opcode.has("wide") && position == 3 && opcode.words.back()[1] == '3');
    }

    void instruction(Tokens tokens) {
        Instruction own;
        own.line = line;
        if (tokens[0][0] == '@') {
            own.is_guarded = true, own.is_guard_negated = tokens[0][1] == '!';
            own.guard = operand(tokens[0].substr(1 + own.is_guard_negated), false);
            tokens.erase(tokens.begin());
        }
        const Opcode opcode{split(tokens[0], ".")};
        if (opcode.is("bra")) own.flow = Flow::BRANCH, branches[kernel.code.size()] = tokens[1];
        else if (opcode.is("ret") || opcode.is("exit")) own.flow = Flow::EXIT;
        else if (tokens[0] == "bar.sync" && tokens.size() == 2 && tokens[1] == "0") own.flow = Flow::BARRIER;
        else {
            for (size_t i = 1; i < tokens.size(); i++) {
                const Tokens parts = split(tokens[i], "+");
                if (parts.size() > 1) own.offset = std::stoll(parts[1]);
                own.operands.push_back(operand(parts[0], is_wide(opcode, i - 1)));
            }
            for (auto find : {arithmetic, memory_access, with_warp}) own.effect = own.effect ? own.effect : find(opcode, own);
            if (!own.effect) throw Fault{"the double does not know the instruction " + tokens[0]};
        }
        cover("has", *kernel.module, line);
        kernel.code.push_back(own);
    }

    void statement(const Tokens &tokens) {
        const std::string &first = tokens[0];
        if (first == ".loc") line = std::stoi(tokens[2]);
        else if (first == ".reg") kinds[split(tokens[2], "<")[0]] = tokens[1].find("64") == 2;
        else if (first == ".shared") symbols[Variable(tokens).name] = Variable(tokens).place(kernel.shared_bytes, 16);
        else if (first == ".local") symbols[Variable(tokens).name] = Variable(tokens).place(kernel.local_bytes);
        else if (first == ".param") {
            const Variable parameter(tokens);
            symbols[parameter.name] = parameter.place(kernel.parameter_bytes);
            kernel.parameters.emplace_back(symbols[parameter.name], parameter.bytes);
        } else if (first.back() == ':') labels[first.substr(0, first.size() - 1)] = kernel.code.size();
        else if (first[0] != '.') instruction(tokens);
    }

    // Reads up to the brace that ends the kernel.
    void read(std::istream &text) {
        for (const char *special : SPECIALS)
            for (const char *axis : {".x", ".y", ".z"}) operands[std::string(special) + axis] = fresh(false, 0);
        operands["%laneid"] = fresh(false, 0);
        for (std::string row; getline(text, row) && row != "}";)
            for (const std::string &part : split(row.substr(0, row.find("//")), ";"))
                if (const Tokens tokens = split(part, " \t,(){}[]|"); !tokens.empty()) statement(tokens);
        for (const auto &[place, label] : branches) kernel.code[place].target = labels.at(label);
        if (kernel.shared_bytes > MOST_SHARED + 1024) throw Fault{kernel.name + " has more than 48 KiB of shared memory"};
    }
};

void parse(const std::string &ptx, Module &module) {
    std::istringstream text(ptx);
    std::map<std::string, Variable> common;
    for (std::string row; getline(text, row);) {
        const Tokens tokens = split(row, " \t;([]");
        if (tokens.size() > 2 && tokens[0] == ".shared") common.emplace(Variable(tokens).name, Variable(tokens));
        if (tokens.size() < 3 || tokens[1] != ".entry") continue;
        module.kernels.push_back({tokens[2], &module});
        Parser{module.kernels.back(), common}.read(text);
    }
}
