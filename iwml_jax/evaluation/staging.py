"""Splits a function into the work that needs no query, and the work for each query."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var


class StagedFunction(NamedTuple):
    """Compiled functions with `apply(prepare(known), queries)[i] == function(known, queries[i])`.

    Attributes:
      prepare: `known -> residuals`, all operations that do not depend on a query.
      apply: `(residuals, queries) -> outputs`, the other operations, for a batch of queries.
    """

    prepare: Callable[[Any], list[jax.Array]]
    apply: Callable[[list[jax.Array], Any], jax.Array]


def _list_variables(atoms: Any) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def stage_function(function: Callable[[Any, Any], Any], known: Any, query: Any) -> StagedFunction:
    """Partially evaluates `function(known, query) -> array`, by partitioning its jaxpr.

    A learner's `predict` takes the support and the queries together. This separates its inner loop
    or its prototypes from its forward pass, with no cooperation from the learner.

    Args:
      function: a traceable function.
      known: a pytree with the shapes and dtypes of the first argument.
      query: the shape and dtype of the second argument, which is one array.
    """
    traced = jax.make_jaxpr(function)(known, query)
    jaxpr = traced.jaxpr
    *known_variables, query_variable = jaxpr.invars
    dependent_variables = {query_variable}
    known_equations = []
    query_equations = []
    for equation in jaxpr.eqns:
        if dependent_variables.isdisjoint(_list_variables(equation.invars)):
            known_equations.append(equation)
        else:
            query_equations.append(equation)
            dependent_variables.update(equation.outvars)
    operands = [atom for equation in query_equations for atom in equation.invars]
    residual_variables = [
        variable
        for variable in dict.fromkeys(_list_variables([*operands, *jaxpr.outvars]))
        if variable not in dependent_variables and variable not in jaxpr.constvars
    ]

    def create_stage(**fields: Any) -> Callable[..., list[jax.Array]]:
        stage = jaxpr.replace(debug_info=jaxpr.debug_info.with_unknown_names(), **fields)
        return functools.partial(jax.core.eval_jaxpr, stage, traced.consts)

    first_stage = create_stage(
        invars=known_variables, outvars=residual_variables, eqns=known_equations
    )
    second_stage = create_stage(invars=[*residual_variables, query_variable], eqns=query_equations)

    def apply(residuals: list[jax.Array], queries: Any) -> jax.Array:
        return jax.vmap(lambda query: second_stage(*residuals, query)[0])(queries)

    return StagedFunction(
        prepare=jax.jit(lambda known: first_stage(*jax.tree.leaves(known))), apply=jax.jit(apply)
    )
