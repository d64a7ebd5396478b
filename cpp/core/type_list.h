// Lists of types, such as the variants of a kernel.
#pragma once

namespace jax_attn {

template <class... Types>
struct TypeList {};

template <class... First, class... Second>
constexpr TypeList<First..., Second...> operator+(TypeList<First...>, TypeList<Second...>) {
  return {};
}

// Calls `visit` with a value of each.
template <class... Types, class Visit>
constexpr void for_each_type(TypeList<Types...>, Visit visit) {
  (visit(Types{}), ...);
}

// Calls `visit` with a value of the first that `accepts`, and says whether there was one.
template <class... Types, class Accepts, class Visit>
bool with_first(TypeList<Types...>, Accepts accepts, Visit visit) {
  return ((accepts(Types{}) && (visit(Types{}), true)) || ...);
}

}  // namespace jax_attn
