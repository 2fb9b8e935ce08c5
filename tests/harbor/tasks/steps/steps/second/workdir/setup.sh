touch given
