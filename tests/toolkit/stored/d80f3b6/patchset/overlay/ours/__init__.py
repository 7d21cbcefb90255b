feature = True
