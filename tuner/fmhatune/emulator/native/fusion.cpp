// Finds the multiplications and additions that ptxas may fuse into one FMA, which rounds once where they round twice.
//
// PTX allows it when neither has a rounding modifier. Both instructions stay in the code. In a run that fuses, the
// multiplication also keeps its factors in two spare slots, and the addition works from those.
#include "decoder.h"

namespace {

// A register slot's value, when that is a product which nothing has changed but for its sign.
struct Product {
  Inst* multiply;
  u32 element;  // Which half of an f32x2 it is.
  bool negated;
};

// Follows products through one stretch of code that no branch enters.
class FusionFinder {
 public:
  explicit FusionFinder(Program& program) : program(program), first_spare(program.slots) {}

  void start_stretch() {
    products.clear();
    next_spare = first_spare;
  }

  void visit(Inst& inst) {
    if (inst.fusion.role == Fusion::Add || inst.fusion.role == Fusion::Subtract)
      for (u32 element = 0; element < inst.writes.size(); element++) fuse(inst, element);
    vector<std::optional<Product>> results;
    for (u32 n = 0; n < inst.writes.size(); n++) results.push_back(result_of(inst, n));
    for (u32 n = 0; n < inst.writes.size(); n++) {
      if (results[n]) {
        products[inst.writes[n]] = *results[n];
      } else {
        products.erase(inst.writes[n]);
      }
    }
  }

 private:
  Program& program;
  std::unordered_map<u32, Product> products;  // By slot.
  u32 first_spare;                            // Every stretch uses the same spare slots.
  u32 next_spare = 0;

  std::optional<Product> product_in(u32 slot) const {
    auto found = products.find(slot);
    return found == products.end() ? std::nullopt : std::optional(found->second);
  }

  // The product that an instruction leaves in the nth slot that it writes, if any.
  std::optional<Product> result_of(Inst& inst, u32 n) const {
    if (inst.guard != NONE) return std::nullopt;
    if (inst.fusion.role == Fusion::Multiply) return Product{&inst, n, false};
    if (inst.fusion.role == Fusion::Move) return product_in(inst.in[n]);
    if (inst.fusion.role != Fusion::Negate) return std::nullopt;
    std::optional<Product> product = product_in(inst.in[0] + n);
    if (!product || product->multiply->fusion.format != inst.fusion.format) return std::nullopt;
    product->negated = !product->negated;
    return product;
  }

  // Gives an addition its fused form. If both of its operands are products, the first is fused.
  void fuse(Inst& add, u32 element) {
    bool subtracts = add.fusion.role == Fusion::Subtract;
    for (u32 operand = 0; operand < 2; operand++) {
      std::optional<Product> product = product_in(add.in[operand] + element);
      if (!product || product->multiply->fusion.format != add.fusion.format) continue;
      u32 factors = keep_factors(*product);
      u32 addend = add.in[1 - operand] + element;
      bool negates_product = product->negated != (subtracts && operand == 1);
      bool negates_addend = subtracts && operand == 0;
      add.fusion.fused[element] = {{factors, factors + 1, addend}, fused_kernel(add, negates_product, negates_addend)};
      return;
    }
  }

  u32 keep_factors(const Product& product) {
    u32& slot = product.multiply->fusion.kept_factors[product.element];
    if (slot == NONE) {
      slot = next_spare;
      next_spare += 2;
      program.slots = std::max(program.slots, next_spare);
    }
    return slot;
  }
};

}  // namespace

void find_fusions(Program& program) {
  std::set<u32> entered{0};
  for (const Inst& inst : program.code) entered.insert(inst.targets.begin(), inst.targets.end());
  FusionFinder finder(program);
  for (u32 place = 0; place < program.code.size(); place++) {
    if (entered.contains(place)) finder.start_stretch();
    finder.visit(program.code[place]);
  }
}
