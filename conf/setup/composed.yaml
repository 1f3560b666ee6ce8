# Written by `quantplan compose`. A setting that is not here had its default.
{}
