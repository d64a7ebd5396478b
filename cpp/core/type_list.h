// Lists of types, such as the variants of a kernel.
#pragma once

#include <type_traits>

namespace jax_attn {

template <class... Types>
struct TypeList {};

template <class... First, class... Second>
constexpr TypeList<First..., Second...> operator+(TypeList<First...>, TypeList<Second...>) {
  return {};
}

template <class Type, class... Types>
constexpr bool contains(TypeList<Types...>) {
  return (std::is_same_v<Type, Types> || ...);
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
