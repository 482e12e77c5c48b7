"""The ops: each has a public function, argument checks and a portable form.

A public function hands over to a jitted one at once. So an eager call is checked once for each
shape, and creates nothing on a device other than its operands'.
"""
